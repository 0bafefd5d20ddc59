"""Keys guard the routes, and a server without one refuses other sites' pages."""

import httpx2
import openai
import pytest

from tests.support.server import (
    ask,
    refusal,
    serving,
    step,
)


def test_keys_guard_everything_but_health_and_the_page():
    config = {"stages": {"f": step("keywords", inline=True)}}
    flags = "--api-key", "user", "--api-key", "second"
    with serving(config, *flags, env={"OMNISTAGE_ADMIN_KEY": "root"}) as server:
        keyless = httpx2.Client(base_url=server.url)

        def status(path, key=None):
            headers = {"authorization": b"Bearer " + key} if key else {}
            return keyless.get(path, headers=headers).status_code

        paths = server.http.get("/openapi.json").json()["paths"]
        plain = [path for path, verbs in paths.items() if "get" in verbs and "{" not in path]
        assert {path for path in plain if status(path) != 401} == {"/", "/health", "/live"}
        for path, verbs in paths.items():
            for verb in verbs.keys() - {"get"}:
                refusal(keyless.request(verb, path), 401)
        keys = (b"user", b"root", b"use", b"\xe9")
        assert [status("/v1/models", key) for key in keys] == [200, 401, 401, 401]
        assert [status("/admin/stages/g/loras", key) for key in keys] == [401, 404, 401, 401]
        assert len(server.openai.models.list().data) == 1
        with pytest.raises(openai.AuthenticationError):
            server.openai.with_options(api_key="other").models.list()


def test_another_sites_page_cannot_use_a_server_that_has_no_key(guarded):
    def call(**headers):
        return guarded.http.post("/v1/generate", json={}, headers=headers)

    assert "allow_origins" in refusal(call(origin="https://other.example"), 403)
    assert "host name" in refusal(call(host="other.example", origin="http://other.example"), 403)
    assert call(origin=guarded.url).status_code == call(host="localhost:1").status_code == 200
    allowed = call(origin="https://app.example")
    assert allowed.status_code == 200
    assert allowed.headers["access-control-allow-origin"] == "https://app.example"


def test_each_key_opens_the_server(keyed):
    statuses = [ask(keyed, key, "GET", "/v1/models").status_code for key in ("a", "b", "a, b", "")]
    assert statuses == [200, 200, 401, 401]
