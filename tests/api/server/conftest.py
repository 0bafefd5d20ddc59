"""The servers that several test files share."""

import functools
import http.server
import threading

import pytest
from PIL import Image

from tests.support import eventually
from tests.support.server import (
    chat,
    embedded,
    serving,
    step,
    talker,
)


@pytest.fixture(scope="package")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("serving")


@pytest.fixture(scope="package")
def running(folder):
    config = talker(folder, {"max_requests": 3}, max_batch_size=1, retries=0, restart_backoff=0)
    with serving(config) as server:
        yield server


@pytest.fixture
def talking(running, folder):
    """A server process with the stage `talk`, which must still answer after each test."""
    for name in ("gate", "log"):
        (folder / name).unlink(missing_ok=True)
    yield running
    (folder / "gate").touch()
    eventually(lambda: running.load()["requests"] == 0)
    assert chat(running, "still here").choices[0].message.content == "still here "


@pytest.fixture(scope="package")
def keyed():
    """A server process with the API keys `a` and `b`."""
    stages = {name: step(name, inline=True) for name in ("film", "noise", "unusual", "keywords")}
    stages["keywords"]["inputs"] = {}
    routes = {"videos": {"stage": "film"}, "images": {"stage": "noise", "output": "noise.value"}}
    serve = {"routes": routes, "max_stored": "300KB", "max_values": 100_000}
    with serving({"stages": stages, "serve": serve}, env={"OMNISTAGE_API_KEYS": "a, b"}) as running:
        yield running


LIMITS = {
    "max_body": "100KB",
    "max_pixels": 64 * 64,
    "max_input_pixels": 100 * 100,
    "max_steps": 10,
    "max_frames": 8,
    "max_audio_seconds": 1,
}


@pytest.fixture(scope="package")
def files(tmp_path_factory):
    """A folder, and a web server for it that notes what it is asked."""
    folder, asked = tmp_path_factory.mktemp("files"), []
    for name in ("open", "open-not", "closed"):
        (folder / name).mkdir()
        Image.new("RGB", (3, 2)).save(folder / name / "a.png")
    (folder / "open/link.png").symlink_to(folder / "closed/a.png")
    (folder / "open/big.png").write_bytes(bytes(200_000))
    (folder / "open/moved").mkdir()  # it is redirected to moved/

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *_):
            asked.append(self.path)

    handler = functools.partial(Handler, directory=folder)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as web:
        threading.Thread(target=web.serve_forever, args=[0.01], daemon=True).start()
        yield folder, f"http://127.0.0.1:{web.server_port}", asked
        web.shutdown()


@pytest.fixture(scope="package")
def guarded(files):
    """A server with low limits, and some allowed paths and origins."""
    folder, web, _ = files
    serve = LIMITS | {
        "allow_media_from": [folder / "open", f"{web}/open"],
        "allow_paths_in": ["typed.source"],
        "allow_origins": ["https://app.example"],
    }
    stages = {
        "any": step("keywords"),
        "typed": step("typed", inputs={}),
        "opens": step("keywords", inputs={"photo_path": "request.photo"}),
        "wired": step("keywords", inputs={"width": "request.across", "link": "request.prompt"}),
    }
    with embedded({"stages": stages, "serve": serve}) as running:
        yield running
