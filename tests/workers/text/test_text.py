"""A text stage's batching, sampling and prompts. Expected tokens come from stock `generate`."""

from collections import Counter

import pytest
from transformers import AutoTokenizer

from omnistage import ConfigError, InvalidRequest, StageError
from tests.support.text import (
    PROMPTS,
    SMALL_VOCAB,
    TINY,
    Stock,
    answers,
    ask,
    check_greedy_output,
    save_tiny,
    serve,
    streamed,
    tokenizer_folder,
)

QUICK = ["Qwen3", "Mistral", "Mamba"]
OTHERS = ["openai-community/gpt2", *(name for name in TINY if name not in QUICK)]
SLOW = [pytest.param(name, marks=pytest.mark.system) for name in OTHERS]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tiny("Qwen3", tmp_path_factory.mktemp("qwen"), vocab_size=SMALL_VOCAB)


@pytest.fixture(scope="module")
def stock(model):
    return Stock(model)


@pytest.fixture(scope="module")
def omni(model):
    with serve(model, device="cpu", inline=True, max_model_len=2000) as omni:
        yield omni


@pytest.mark.parametrize("name", QUICK + SLOW)
def test_greedy_output_equals_generate_alone_batched_and_joining_late(name, tmp_path):
    mode = TINY[name][1] if name in TINY else "packed"
    model = save_tiny(name, tmp_path) if name in TINY else name
    with serve(model, device="cpu", inline=True, max_batch_size=4) as omni:
        check_greedy_output(omni, Stock(model), mode, [20, 7, 12, 20, 3])


def test_a_history_goes_before_the_prompt(omni, stock):
    turns = [("user", "I am Ada."), ("assistant", "Hello."), ("user", "Who am I?")]
    *history, last = messages = [{"role": role, "content": text} for role, text in turns]
    (output,) = answers(omni, ask(last["content"], raw=False, history=history, max_tokens=6))
    assert output.token_ids == stock.greedy(stock.chat(messages), 6)
    with pytest.raises(InvalidRequest, match="history: cannot go with `messages`"):
        omni.generate({"messages": messages, "history": history})


def test_a_shared_prefix_is_computed_once_even_within_one_step(omni, stock):
    prefix = "Zebras, as every keeper in the northern hemisphere will tell you, are fond of"
    shared = len(stock.tokenizer(prefix).input_ids)
    prompts = [f"{prefix} {word}" for word in ("grass", "music", "rain")]
    outputs = answers(omni, *(ask(prompt, max_tokens=5) for prompt in prompts[:2]))
    outputs += answers(omni, ask(prompts[2], max_tokens=5))
    assert [output.usage.cached_tokens for output in outputs] == [0, shared, shared]
    assert [output.token_ids for output in outputs] == [stock.greedy(p, 5) for p in prompts]


def test_a_seed_gives_the_same_sample_alone_or_batched(omni):
    requests = [ask("My favourite", seed, max_tokens=10, temperature=1.2) for seed in (1, 2, 3)]
    batched = answers(omni, *requests, ask("Other", max_tokens=5, top_p=0.5))[:3]
    assert len({output.text for output in batched}) == 3
    assert answers(omni, requests[1])[0].token_ids == batched[1].token_ids
    (drawn,) = answers(omni, ask("My favourite", max_tokens=6, top_k=0))
    assert (
        answers(omni, ask("My favourite", drawn.seed, max_tokens=6, top_k=0))[0].text == drawn.text
    )


@pytest.mark.parametrize(
    "settings", [{"top_k": 3, "temperature": 0.7}, {"top_p": 0.4}, {"min_p": 0.4, "top_k": 0}]
)
def test_samples_follow_the_distribution_of_generate(omni, stock, settings):
    given = stock.tokenizer(PROMPTS[0], return_tensors="pt")
    options = {"output_scores": True, "return_dict_in_generate": True, "do_sample": True}
    chances = stock.model.generate(**given, max_new_tokens=1, **options, **settings).scores[0][0]
    chances = chances.softmax(-1)
    requests = [ask(PROMPTS[0], s, max_tokens=1, **settings) for s in range(300)]
    seen = Counter(output.token_ids[0] for output in answers(omni, *requests))
    assert set(seen) == set(chances.nonzero().flatten().tolist())
    assert all(abs(count / 300 - chances[token]) < 0.09 for token, count in seen.items())


def test_a_stop_string_across_tokens_never_leaks(omni, stock):
    (whole,) = answers(omni, ask(PROMPTS[0], max_tokens=12))
    three_tokens = stock.tokenizer.decode(whole.token_ids[5:8], skip_special_tokens=True)
    stop = three_tokens[1:]  # It starts inside a token.
    deltas, cut = streamed(omni, ask(PROMPTS[0], max_tokens=12, stop=["never", stop]))
    assert "".join(deltas) == cut.text == whole.text[: whole.text.index(stop)]
    assert len(deltas) > 1 and (cut.finish_reason, whole.finish_reason) == ("stop", "length")


def test_sampled_choices_are_streamed_and_reach_every_option(omni):
    options = ["red sky over sea", "red sky over land", "blue"]
    sampled = [streamed(omni, ask("I saw a", s, choices=options, temperature=9)) for s in range(12)]
    assert all("".join(deltas) == output.text for deltas, output in sampled)
    assert {output.text for _, output in sampled} == set(options)


@pytest.mark.parametrize(
    ("request_", "told"),
    [
        (ask("x", temprature=1), "did you mean 'temperature'"),
        (ask("x", temperature=float("nan")), "temperature"),
        (ask("x", max_tokens=0), "max_tokens: expected `int` >= 1"),
        (ask("x", stop=""), "stop"),
        (ask("x", choices=[]), "choices"),
        (ask("x", choices=["a very long choice"], max_tokens=2), "choices: the longest has 5"),
        (ask("x", logit_bias={10**6: 1}), "below 4096"),
        (ask({}), "missing 'prompt' or 'messages'"),
        (ask({"messages": [{"role": "user"}]}), "content"),
        (ask(""), "empty"),
        (ask("word " * 3000), "3001 tokens, and max_model_len is 2000"),
        (ask("word " * 100_000), "500000 characters, and max_model_len is 2000"),
    ],
)
def test_a_bad_request_fails_alone_and_says_why(omni, request_, told):
    bad, good = answers(omni, request_, ask("Hi", max_tokens=1))
    assert isinstance(bad, InvalidRequest) and told in str(bad)
    assert len(good.token_ids) == 1


def test_a_special_token_that_the_config_does_not_list_adds_no_text(omni, stock):
    token = stock.tokenizer.convert_tokens_to_ids("<jupyter_script>")
    assert token not in stock.tokenizer.all_special_ids
    [output] = answers(omni, ask("Hi", max_tokens=2, logit_bias={token: 100}))
    assert output.token_ids == [token, token]
    assert output.text == stock.tokenizer.decode(output.token_ids, skip_special_tokens=True) == ""


def test_an_abort_leaves_its_neighbours_as_they_were(omni, stock):
    long = {"w": {"raw": True, "max_tokens": 1500, "ignore_eos": True}}
    with omni.stream("Forever", params=long, request_id="long") as events:
        next(events)
        with omni.stream(PROMPTS[0], params=ask("", max_tokens=15).params) as others:
            next(others)
            assert omni.abort("long")
            *_, result = others
    assert result["w"].token_ids == stock.greedy(PROMPTS[0], 15)
    assert omni.rpc("w", "jobs") == [0]


@pytest.mark.system
def test_the_kv_budget_holds_through_long_prompts_and_changing_sizes(tmp_path):
    model = save_tiny("Qwen3", tmp_path)
    stock, budget = Stock(model), 256 * 3000  # 256 bytes a token
    lengths = [5, 90, 700, 2500, 30, 30, 30, 1200, 8, 1400, 2990]
    prompts = [f"{n}:" + " sea sky" * (length // 2 - 2) for n, length in enumerate(lengths)]
    with serve(model, device="cpu", inline=True, kv_cache_memory=budget) as omni:
        expected = {prompt: stock.greedy(prompt, 6) for prompt in prompts}
        for batch in (prompts, prompts[::-1]):
            outputs = answers(omni, *(ask(prompt, max_tokens=6) for prompt in batch))
            assert [output.token_ids for output in outputs] == [expected[p] for p in batch]
            assert 0 < omni.rpc("w", "kv_cache_bytes")[0] <= budget
        result = omni.generate(prompts[-1], params={"w": {"raw": True}})
        assert result["w"].usage.total_tokens == 3000
        assert result.warnings == ["stage 'w': the text was cut at max_model_len (3000 tokens)"]
    with pytest.raises(ConfigError, match="hold 3000 tokens"):
        serve(model, device="cpu", inline=True, kv_cache_memory=budget, max_model_len=4000).start()


def test_templates_and_reuse_off_and_a_nan_reaches_nobody_else(tmp_path):
    def poison(model):
        model.get_input_embeddings().weight.data[token] = float("nan")
        model.generation_config.repetition_penalty = 1.3

    (token,) = AutoTokenizer.from_pretrained(tokenizer_folder(SMALL_VOCAB))(" fire").input_ids
    stock = Stock(model := save_tiny("Qwen3", tmp_path, poison, SMALL_VOCAB))

    def expected(prompt):
        user = {"role": "user", "content": f"{{In}} Welsh: {prompt}"}
        return stock.greedy(stock.chat([{"role": "system", "content": "Be brief."}, user]), 8)

    def asking(prompt):
        return ask({"prompt": prompt, "tongue": "Welsh"}, max_tokens=8)

    options = {
        "system": "Be brief.",
        "template": "{{In}} {tongue}: {prompt}",
        "prefix_reuse": False,
    }
    with serve(model, device="cpu", inline=True, **options) as omni:
        bad, good = answers(omni, asking("a long line that ends in fire"), asking("{tongue} {0}"))
        assert isinstance(bad, StageError) and "NaN or infinity" in str(bad)
        assert good.token_ids == expected("{tongue} {0}")
        later = answers(omni, asking("a"), asking("a much longer one, so that masks are needed"))
        assert later[0].token_ids == expected("a") and later[1].usage.cached_tokens == 0
        with pytest.raises(InvalidRequest, match="missing 'tongue'"):
            omni.generate("x")


@pytest.mark.system
def test_bfloat16_takes_the_fast_path_and_an_absent_device_is_refused(tmp_path):
    model = save_tiny("Qwen3", tmp_path)
    with serve(model, dtype="bfloat16", inline=True) as omni:
        (replica,) = omni.health()["w"]
        assert replica.mode == "packed"
        assert replica.ranks[0].weight_bytes == 2 * Stock(model).model.num_parameters()
        assert len(answers(omni, ask("Hi", max_tokens=5))[0].token_ids) == 5
    with pytest.raises(ConfigError, match="device: 'cuda:99' was asked for"):
        serve(model, device="cuda:99", inline=True).start()
