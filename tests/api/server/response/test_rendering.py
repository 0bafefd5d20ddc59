"""Outputs that JSON cannot hold as they are."""

from tests.support.server import (
    ask,
    refusal,
)


def test_an_answer_keeps_floats_that_json_lacks_and_refuses_keys_that_collide(keyed):
    def answer(prompt):
        body = {"inputs": prompt, "outputs": ["unusual"]}
        return ask(keyed, "a", "POST", "/v1/generate", json=body)

    floats = [{"$float": "nan"}, {"$float": "inf"}, {"$float": "-inf"}, None]
    assert answer("floats").json()["outputs"]["unusual"]["value"] == floats
    assert "two keys are both '1'" in refusal(answer("keys"), 500)
