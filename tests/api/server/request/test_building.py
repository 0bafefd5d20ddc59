"""The fields of an OpenAI route reach the right stage."""

import pytest

from tests.support.server import (
    embedded,
    step,
    user,
)


@pytest.mark.parametrize(
    ("inputs", "seeds"), [({}, ["7", "8"]), ({"seed": "one.value"}, ["1", "1"])]
)
def test_a_function_gets_each_choices_seed_unless_an_edge_gives_it_one(inputs, seeds):
    stages = {
        "one": step("one"),
        "dice": step("dice", inputs={"prompt": "request.prompt", **inputs}),
    }
    with embedded({"stages": stages, "serve": {"routes": {"chat": {"stage": "dice"}}}}) as server:
        answer = server.openai.chat.completions.create(model="", messages=user("Hi"), seed=7, n=2)
    assert [choice.message.content for choice in answer.choices] == seeds
