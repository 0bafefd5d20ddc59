"""/v1/realtime has the HTTP routes' keys, origin checks, limits and metrics."""

import base64
import json
import signal
import socket

import psutil
import pytest
from websockets.exceptions import ConnectionClosed, InvalidStatus

from tests.support import eventually, one
from tests.support.live import speech
from tests.support.realtime import message, realtime, socket_of
from tests.support.server import embedded, metric, refusal, serving
from tests.support.voice_steps import agent


def refused(server, query="", **options):
    """Return the status and the code of a handshake's refusal."""
    with pytest.raises(InvalidStatus) as caught, socket_of(server, query, **options):
        pass
    response = caught.value.response
    return response.status_code, json.loads(response.body)["error"]["code"]


def close_code(client):
    with pytest.raises(ConnectionClosed) as caught:
        while True:
            client.socket.recv(60)
    return caught.value.rcvd and caught.value.rcvd.code


def test_the_key_comes_in_a_header_or_from_a_browser_in_a_subprotocol():
    encoded = base64.urlsafe_b64encode(b"a key/2").decode().rstrip("=")
    with embedded(agent(), api_keys=["one", "a key/2"]) as server:
        for wrong in (["realtime"], ["openai-insecure-api-key.two"], ["base64url-api-key.___"]):
            assert refused(server, subprotocols=wrong) == (401, "invalid_api_key")
        with realtime(server, additional_headers={"authorization": "Bearer one"}) as client:
            assert client.socket.response.headers["x-request-id"]
        for key in ("openai-insecure-api-key.one", f"base64url-api-key.{encoded}"):
            with realtime(server, subprotocols=[key, "realtime"]) as client:
                assert client.socket.subprotocol == "realtime"


def test_another_sites_page_an_unknown_model_and_too_many_sessions_are_refused():
    config = agent(top={"sessions": {"max_sessions": 1}})
    config["serve"]["allow_origins"] = ["https://app.example"]
    with embedded(config) as server:
        assert refused(server, origin="https://other.example") == (403, "origin_refused")
        assert refused(server, "?model=gpt-realtime") == (404, "model_not_found")
        assert "it is a WebSocket" in refusal(server.http.get("/v1/realtime"), 404)
        with realtime(server, origin="https://app.example") as client:
            assert refused(server) == (429, "overloaded")
            client.say(speech("short", 1))
            client.until("response.done")
            assert metric(server, "sessions") == 1
        eventually(lambda: metric(server, "sessions") == 0)
        route = {"route": "/v1/realtime"}
        assert metric(server, "requests_total", outcome="done", **route) == 2
        for status in ("101", "403", "404", "429"):
            assert metric(server, "http_responses_total", status=status, **route) == 1


@pytest.mark.parametrize("routes", [{"realtime": False}, {"chat": False, "transcriptions": False}])
def test_the_route_can_be_turned_off(routes):
    config = agent()
    config["serve"]["routes"] |= routes
    for each in (config, one("echo")):
        with embedded(each) as server:
            assert refused(server) == (400, "unsupported_route")
            assert "realtime" not in server.http.get("/v1/pipeline").json()["routes"]


def test_an_idle_session_is_closed_with_the_reason():
    config = agent(top={"sessions": {"max_idle_seconds": 0.3}})
    with embedded(config) as server, realtime(server) as client:
        assert client.until("error")[-1]["error"]["code"] == "session_expired"
        assert close_code(client) == 1000


def test_a_disconnect_aborts_the_response(tmp_path):
    with embedded(agent(writer={"defaults": {"gate": tmp_path / "never"}})) as server:
        with realtime(server) as client:
            client.type("Hello.")
            client.ask("response.create", "response.output_audio.delta")
            assert server.load()["requests"] == 1
        eventually(lambda: server.load()["requests"] == 0)


def test_an_oversized_message_ends_one_session_and_a_signal_ends_the_others():
    config = agent(inline=False)
    config["serve"]["max_body"] = "64KiB"
    with serving(config) as server, realtime(server) as client, realtime(server) as other:
        client.say(speech("long"))
        assert close_code(client) == 1009
        server.process.send_signal(signal.SIGTERM)
        assert close_code(other) in (1001, 1012)
        assert server.process.wait(60) == 128 + signal.SIGTERM
        assert "Traceback" not in server.log.read_text()


def test_a_client_that_stops_reading_costs_bounded_memory_and_is_dropped():
    """The answer alone would be 1 GB of sound, and the retrieved items 400 MB."""
    says = {"defaults": {"says": "This is a sentence of some length, to be spoken. " * 3000}}
    config = agent(inline=False, writer=says, top={"sessions": {"max_idle_seconds": 3}})
    with serving(config) as server, realtime(server, max_queue=1) as client:
        client.type("x" * 200_000, id="a")
        client.respond(output_modalities=["text"])
        process = psutil.Process(server.process.pid)
        before, peaks = process.memory_info().rss, []
        client.socket.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**16)
        client.send("conversation.item.create", item=message("Go on."))
        client.send("response.create")
        for _ in range(2000):
            client.send("conversation.item.retrieve", item_id="a")

        def is_dropped():
            peaks.append(process.memory_info().rss)
            return metric(server, "sessions") == 0

        eventually(is_dropped, 60)
        assert max(peaks) - before < 150 * 2**20
        eventually(lambda: server.load()["requests"] == 0)
