"""Files come only from where the operator allows, and decode to a bounded size."""

import numpy as np
import pytest
from PIL import Image

from omnistage.server.errors import APIError
from omnistage.server.request import uploads
from omnistage.stages.options.serving import ServeOptions
from tests.support.audio import encoded
from tests.support.server import (
    generate,
    png,
    refusal,
    send,
    url_of,
)


def test_media_comes_only_from_where_the_operator_allows(guarded, files):
    folder, web, asked = files
    for root in (folder.as_uri(), web):
        assert send(guarded, {"a": {"$image": f"{root}/open/a.png"}}).status_code == 200
        assert "max_body" in refusal(send(guarded, {"a": {"$image": f"{root}/open/big.png"}}))
        for path in ("closed", "open-not", "open/../closed", "open/%2e%2e/closed"):
            told = refusal(send(guarded, {"a": {"$image": f"{root}/{path}/a.png"}}))
            assert "allow_media_from" in told
    for url in (
        folder / "open/a.png",
        (folder / "open/link.png").as_uri(),
        f"{guarded.url}/open/a",
    ):
        assert "allow_media_from" in refusal(send(guarded, {"a": {"$image": str(url)}}))
    assert "301" in refusal(send(guarded, {"a": {"$image": f"{web}/open/moved"}}))
    assert asked == ["/open/a.png", "/open/big.png", "/open/moved"]


@pytest.mark.parametrize("tag", ["$image", "$audio", "$array"])
@pytest.mark.parametrize("url", ["data:,", "data:;base64,A", url_of(b"not a file"), 7])
def test_a_broken_file_is_a_400(guarded, tag, url):
    assert refusal(send(guarded, {"photo": {tag: url}})).startswith("photo: ")


def test_a_small_file_cannot_decode_to_a_huge_picture(keyed):
    blank = {"$image": url_of(png(Image.new("1", (9000, 9000))))}
    assert "1000 times their size" in refusal(generate(keyed, picture=blank))


@pytest.mark.anyio
async def test_the_files_of_one_request_share_a_bound_on_their_decoded_size(monkeypatch):
    monkeypatch.setattr(uploads, "FREE_BYTES", 1_000_000)
    monkeypatch.setattr(uploads, "MAX_EXPANSION", 10)
    silence = encoded(np.zeros((2, 96_000)), 48_000, "flac", "flac")
    files = uploads.Uploads(ServeOptions())
    assert (await files.audio("first", silence)).seconds == 2
    with pytest.raises(APIError, match="second: it is longer than the limit of 58,000"):
        await files.audio("second", silence)
    dense = encoded(np.zeros((2, 480_000)), 48_000)
    assert (await files.audio("third", dense)).seconds == 10


def test_base64_in_either_alphabet_is_read_whole_or_refused(keyed):
    for spelling in ("+/+/+w==", "-_-_-w", "+/+/\r\n+w=="):
        kept = generate(keyed, data={"$bytes": f"data:;base64,{spelling}"}).json()["outputs"]
        assert kept["keywords"]["value"]["data"]["$bytes"].endswith(",+/+/+w==")
    assert refusal(generate(keyed, data={"$bytes": "data:;base64,%2B%2BAA"})).startswith("data")
