"""Claims about a text stage that random weights cannot show."""

import pytest

from tests.support import SMOL
from tests.support.text import Stock, answers, ask, check_greedy_output, serve

pytestmark = pytest.mark.system


@pytest.fixture(scope="module")
def smol():
    with serve(SMOL, device="cpu", inline=True, max_batch_size=4) as omni:
        yield omni


@pytest.fixture(scope="module")
def smol_stock():
    return Stock(SMOL)


def test_a_trained_models_greedy_output_equals_generate(smol, smol_stock):
    check_greedy_output(smol, smol_stock, "packed", [8, 4, 7, 8, 3])


def test_prompts_and_messages_go_through_the_chat_template(smol, smol_stock):
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    expected = smol_stock.greedy(smol_stock.chat(messages), 40)
    by_prompt, by_messages = answers(
        smol, ask(messages[0]["content"], raw=False), ask({"messages": messages})
    )
    assert by_prompt.token_ids == by_messages.token_ids == expected
    assert by_prompt.finish_reason == "stop" and "Paris" in by_prompt.text
    assert by_prompt.usage.total_tokens == by_prompt.usage.prompt_tokens + len(expected)


def test_the_model_picks_the_right_choice(smol):
    listed, mapped, shorter, longer = answers(
        smol,
        ask("The capital of France is", choices=["Berlin", "Paris", "Rome"]),
        ask("The capital of Italy is", choices={"Berlin": "DE", "Paris": "FR", "Rome": "IT"}),
        ask("The capital of France is", choices=["Paris", "Paris Hilton"]),
        ask("The Statue of Liberty is in", choices=["New", "New York"]),
    )
    assert [o.text for o in (listed, mapped, shorter, longer)] == [
        "Paris",
        "IT",
        "Paris",
        "New York",
    ]


def test_a_grammar_that_allows_the_models_own_answer_leaves_it_alone(smol):
    question = "What is the capital of France?"
    free, formed = answers(smol, *(ask(question, raw=False, regex=r) for r in (None, ".+")))
    assert formed.token_ids == free.token_ids and formed.text == free.text
