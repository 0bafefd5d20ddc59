"""A call's requests carry its owner's share, priority and cache salt, and its uploads."""

import os
from pathlib import Path

import httpx2
import numpy as np
import pytest
from PIL import Image

from omnistage import create_app
from tests.support import eventually
from tests.support.server import (
    ask,
    generate,
    picture,
    png,
    refusal,
    step,
    url_of,
)


def test_a_key_may_lower_its_priority_but_not_raise_it(keyed):
    def at(priority):
        body = {"inputs": "x", "priority": priority, "outputs": ["keywords"]}
        return ask(keyed, "a", "POST", "/v1/generate", json=body)

    assert at(-1).status_code == 200
    assert refusal(at(1)).startswith("priority")


@pytest.mark.parametrize("keys", [[], ["a"], ["a", "b"]])
@pytest.mark.anyio
async def test_shares_and_cached_prefixes_go_by_key_if_there_are_several(keys, monkeypatch):
    routes = {"chat": {"stage": "talk", "output": "talk.value"}}
    config = {"stages": {"talk": step("rewrite", inline=True)}, "serve": {"routes": routes}}
    config["stages"]["talk"]["inputs"] = {"idea": "request.prompt"}
    app, seen = create_app(config, api_keys=keys), []
    observer = app.server.only.observer
    submit = observer.submit
    monkeypatch.setattr(observer, "submit", lambda r, *a, **k: seen.append(r) or submit(r, *a, **k))
    transport = httpx2.ASGITransport(app)
    await app.server.start()
    try:
        async with httpx2.AsyncClient(transport=transport, base_url="http://localhost") as client:
            for key, salt in (
                ("a", None),
                ("a", None),
                ("b" if keys[1:] else "a", None),
                ("a", "s"),
            ):
                body = {"prompt": "x", "n": 2, "cache_salt": salt}
                headers = {"authorization": f"Bearer {key}"}
                (
                    await client.post("/v1/completions", json=body, headers=headers)
                ).raise_for_status()
    finally:
        await app.server.close()

    def groups(values):
        return [values.index(value) for value in values]

    tenants, salts = [r.tenant for r in seen], [r.cache_salt for r in seen[::2]]
    assert tenants[::2] == tenants[1::2]
    if keys[1:]:
        assert (groups(tenants[::2]), groups(salts)) == ([0, 0, 2, 0], [0, 0, 2, 3])
    else:
        assert (groups(tenants[::2]), salts) == ([0, 1, 2, 3], [None, None, None, "s"])


def test_a_large_upload_reaches_its_stage_whole_and_is_not_kept(keyed):
    def segments():
        links = (os.path.realpath(fd) for fd in Path(f"/proc/{keyed.process.pid}/fd").iterdir())
        return sum("memfd:omnistage" in link for link in links)

    image = Image.linear_gradient("L").resize((1500, 1000)).convert("RGB")
    counts = []
    for _ in range(6):
        answer = generate(keyed, pictures=[{"$image": url_of(png(image, compress_level=1))}])
        [back] = answer.json()["outputs"]["keywords"]["value"]["pictures"]
        assert np.array_equal(picture(back["$image"]), image)
        counts.append(segments())
    eventually(lambda: segments() <= counts[0] + 2)
