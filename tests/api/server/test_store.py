"""Stored videos and pictures belong to their API key, which has a share of the store."""

import pytest

from omnistage import InvalidRequest, Overloaded
from omnistage.server.store import Store
from tests.support.server import (
    ask,
    refusal,
)


def test_a_video_belongs_to_its_key(keyed):
    id = ask(keyed, "a", "POST", "/v1/videos", json={"prompt": "secret"}).json()["id"]
    assert ask(keyed, "b", "GET", "/v1/videos").json()["data"] == []
    for method, rest in (("GET", ""), ("GET", "/content"), ("DELETE", "")):
        refusal(ask(keyed, "b", method, f"/v1/videos/{id}{rest}"), 404)
    assert [video["id"] for video in ask(keyed, "a", "GET", "/v1/videos").json()["data"]] == [id]


def test_a_key_that_fills_the_store_loses_only_its_own_pictures(keyed):
    def paint(key):
        body = {"prompt": "x", "response_format": "url"}
        return ask(keyed, key, "POST", "/v1/images/generations", json=body).json()["data"][0]["url"]

    first, flood = paint("a"), [paint("b") for _ in range(10)]
    assert [ask(keyed, key, "GET", first).status_code for key in ("a", "", "b")] == [200, 200, 404]
    assert "max_stored" in refusal(ask(keyed, "b", "GET", flood[0]), 410)
    assert ask(keyed, "b", "GET", flood[-1]).status_code == 200


@pytest.mark.anyio
async def test_one_large_file_does_not_take_the_share_of_another_key():
    store = Store(100_000, 60)
    store.put("a", "kept", "file", 30_000)
    with pytest.raises(Overloaded, match="their share"):
        store.make_room("b", 90_000)
    with pytest.raises(InvalidRequest, match="max_stored"):
        store.make_room("a", 100_000)
    assert store.get("a", "kept") == "file"
