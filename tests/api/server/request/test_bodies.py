"""Bodies are read within the limits, and a bad one is refused with its cause."""

import json

import pytest

from tests.support import lines
from tests.support.server import (
    CHAT,
    ask,
    generate,
    refusal,
    send,
    user,
)


@pytest.mark.parametrize(
    ("body", "told"),
    [
        (b"{", "not a JSON object"),
        (b"[]", "not a JSON object"),
        (b'{"messages": "\xff"}', "not a JSON object"),
        (b'{"x": ' + b"[" * 100 + b"]" * 100 + b"}", "deeper than 64"),
        (b'{"x": ' + b"[" * 100_000, "not a JSON object"),
        (b"{}", "missing `messages`"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "robot", "content": "x"}]}, "unknown role 'robot'"),
        ({"temperature": "hot"}, "temperature: expected"),
        ({"temprature": 1}, "did you mean 'temperature'"),
        ({"top_p": 0.5}, "top_p: stage 'f'"),
        ({"tools": [{"type": "function"}]}, "tools"),
        ({"logprobs": True}, "logprobs: stage 'f' gives no"),
        ({"n": 17}, "over max_n"),
        ({"seed": 2**63}, "seed"),
        ({"seed": 1, "extra_body": {"seed": 2}}, "another value in `extra_body`"),
        ({"modalities": ["audio"]}, "supported: text"),
        ({"messages": user([{"type": "file"}])}, "supported: text, image_url, input_audio"),
        ({"params": {"g": {}}}, "unknown stage 'g'"),
    ],
)
def test_a_bad_body_is_a_400_that_names_the_cause(talking, folder, body, told):
    if isinstance(body, bytes):
        response = talking.http.post(CHAT, content=body)
    else:
        response = talking.http.post(CHAT, json={"messages": user("hello")} | body)
    assert told in refusal(response)
    assert not lines(folder / "log")


def test_a_body_as_people_send_it_is_read(talking):
    text = '\ufeff{"messages": [{"role": "user", "content": "caf\u00e9"}],\r\n"stop": null, "n": 1}'
    as_curl = {"content-type": "application/x-www-form-urlencoded"}
    answer = talking.http.post(CHAT, content=text.encode(), headers=as_curl).json()
    assert answer["choices"][0]["message"]["content"] == "caf\u00e9 "


def test_a_large_body_is_413_with_or_without_a_length(guarded):
    assert "max_body" in refusal(send(guarded, {"prompt": "x" * 100_000}), 413)
    pieces = iter([b'{"inputs": "', *[b"x" * 10_000] * 11, b'"}'])
    assert "max_body" in refusal(guarded.http.post("/v1/generate", content=pieces), 413)
    upload = guarded.http.post("/v1/images/edits", files={"image": bytes(100_001)})
    assert "max_body" in refusal(upload, 413)


def test_json_values_are_bounded_and_punctuation_in_text_is_not_counted(keyed):
    text = '\\",[{\\' * 100_000
    kept = generate(keyed, text=[text, text], many=[0] * 99_000).json()["outputs"]["keywords"]
    assert kept["value"] == {"text": [text, text], "many": [0] * 99_000}
    assert "max_values" in refusal(generate(keyed, text=text, many=[0] * 100_001), 413)
    form = {"prompt": (None, "x"), "many": (None, json.dumps([0] * 100_001))}
    assert "max_values" in refusal(ask(keyed, "a", "POST", "/v1/videos", files=form), 413)
    escaped = {"prompt": "é" * 50_001}
    assert "max_values" in refusal(ask(keyed, "a", "POST", "/v1/videos", data=escaped), 413)
    video = ask(keyed, "a", "POST", "/v1/videos", data={"prompt": "é &"}).json()
    ask(keyed, "a", "DELETE", f"/v1/videos/{video['id']}")
    assert video["prompt"] == "é &"


def test_a_forms_params_may_be_json(keyed):
    form = {"prompt": (None, "x"), "params": (None, '{"absent": {}}')}
    assert "unknown stage 'absent'" in refusal(ask(keyed, "a", "POST", "/v1/videos", files=form))
