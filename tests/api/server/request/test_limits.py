"""A request stays within the limits, and names no path, import or URL."""

import io

import numpy as np
import pytest
from PIL import Image

from omnistage import Audio
from tests.support.server import (
    generate,
    png,
    refusal,
    send,
    url_of,
)


def image(width, height):
    return {"$image": url_of(png(Image.new("1", (width, height))))}


@pytest.mark.parametrize(
    ("within", "over", "limit"),
    [
        ({"width": 128, "height": 32}, {"width": 128, "height": 33}, "max_pixels"),
        ({"width": 64}, {"width": 65}, "max_pixels"),
        ({"across": 64}, {"across": 65}, "max_pixels"),
        ({"num_inference_steps": 10}, {"num_inference_steps": 10**400}, "max_steps"),
        ({"sigmas": [0.5] * 10}, {"sigmas": [0.5] * 11}, "max_steps"),
        ({"timesteps": [999]}, {"timesteps": [1] * 11}, "max_steps"),
        ({"num_frames": 8}, {"num_frames": 9}, "max_frames"),
        ({"a": image(100, 100)}, {"a": image(100, 101)}, "max_input_pixels"),
        ({"a": [image(70, 70)] * 2}, {"a": [image(70, 70)] * 3}, "max_input_pixels"),
        (*({"a": {"$audio": url_of(Audio([0.0] * n, 8000).wav())}} for n in (8000, 8001)), "1 s"),
    ],
)
def test_a_limit_holds_however_the_value_arrives(guarded, within, over, limit):
    assert send(guarded, within).status_code == 200
    assert limit in refusal(send(guarded, over))
    if "across" not in over:
        assert limit in refusal(send(guarded, any=over))


@pytest.mark.parametrize(
    "given",
    [
        {"log": "/srv/data"},
        {"log": "notes.txt"},
        {"log": "~"},
        {"call": "os:system"},
        {"where": "http://127.0.0.1:1/a"},
        {"path": "notes"},
        {"image": "cat"},
        {"prompt_file": "notes"},
        {"options": {"deep": ["../up"]}},
        {"prompt": {"url": "anything"}},
    ],
)
def test_a_request_cannot_name_a_path_an_import_or_a_url(guarded, given):
    assert "allow_paths_in" in refusal(send(guarded, given))
    assert "allow_paths_in" in refusal(send(guarded, any=given))


def test_text_stays_text_and_the_operator_can_allow_a_path(guarded):
    text = "see https://a.example/b or /etc/hosts"
    typed = {"style": "warm, soft. 16:9!", "source": "/srv/data"}
    outputs = send(guarded, {"prompt": text}, typed=typed).json()["outputs"]
    assert outputs["any"]["value"] == {"prompt": text} and outputs["wired"]["value"] == {
        "link": text
    }
    assert outputs["typed"]["value"] == [1, "None", *typed.values()]
    assert "typed.out" in refusal(send(guarded, typed={"out": "notes"}))
    assert "opens.photo_path" in refusal(send(guarded, {"photo": "notes"}))
    assert "count: expected integer" in refusal(send(guarded, typed={"count": 1.5}))
    part = {"type": "image_url", "image_url": {"url": "http://127.0.0.1:1/a"}}
    assert "a part is" in refusal(send(guarded, {"messages": [{"content": [part]}]}))


def test_beams_are_bounded_however_they_are_given(keyed):
    np.save(file := io.BytesIO(), np.array(17))
    assert generate(keyed, num_beams=16).status_code == 200
    for params in (
        {"num_beams": 17},
        {"num_return_sequences": {"$array": url_of(file.getvalue())}},
        {"generate_kwargs": {"generation_config": {"num_beams": 17}}},
    ):
        assert "is over max_n" in refusal(generate(keyed, **params))
