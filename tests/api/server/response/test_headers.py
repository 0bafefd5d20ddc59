"""The headers of every response: the request's id, and its stages' times."""

import re

import pytest

from tests.support.server import CHAT, embedded, serving, step, talker, user


@pytest.mark.parametrize(
    ("given", "is_kept"), [("order-7", True), ("two words", False), ("a" * 201, False)]
)
def test_a_callers_id_is_repeated_if_it_is_safe_to(talking, given, is_kept):
    found = talking.http.get("/v1/models", headers={"x-request-id": given}).headers["x-request-id"]
    assert found == given if is_kept else re.fullmatch("[0-9a-f]{32}", found)


def test_a_callers_id_is_in_the_access_log_and_beside_its_error(tmp_path):
    with serving(talker(tmp_path, inline=True), "--verbose") as server:
        for _ in range(2):  # An id may repeat.
            body, headers = {"messages": user("raise")}, {"x-request-id": "order-%s"}
            assert server.http.post(CHAT, json=body, headers=headers).status_code == 500
        assert server.said("request order-%s: stage 'f'.*on purpose")
        assert server.said(f'order-%s - "POST {CHAT} HTTP/1.1" 500')


def test_server_timing_has_each_stage_that_has_finished():
    stages = {"идея": step("rewrite"), "b": step("talk", inputs={"prompt": "идея.value"})}
    with embedded({"stages": stages}) as server:
        response = server.http.post("/v1/generate", json={"inputs": {"idea": "sea"}})
    found = dict(each.split(";dur=") for each in response.headers["server-timing"].split(", "))
    stats, names = response.json()["stats"], {"идея": "%D0%B8%D0%B4%D0%B5%D1%8F", "b": "b"}
    expected = {
        f"{names[stage]}.{kind}": f"{stats[stage][f'{kind}_s'] * 1000:.2f}"
        for stage in stages
        for kind in ("queue", "run")
    }
    assert found == expected


def test_a_streams_server_timing_has_the_time_to_its_first_chunk(talking):
    body = {"messages": user("one wait"), "stream": True}
    with talking.http.stream("POST", CHAT, json=body) as response:
        assert re.fullmatch(r"f\.first;dur=[0-9.]+", response.headers["server-timing"])
