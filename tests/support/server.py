"""Servers for tests, as an `omnistage serve` process or on a thread, and clients for them."""

import asyncio
import base64
import io
import json
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import httpx2
import uvicorn
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families

from omnistage.orchestrator.config.loading import Source, read_source
from omnistage.server.app import create_app
from tests.support import eventually

CHAT = "/v1/chat/completions"


@dataclass
class Server:
    """A running server and its clients. Only one from `serving` has a process and a log."""

    url: str = ""
    key: str | None = None
    process: subprocess.Popen | None = None
    log: Path | None = None

    @cached_property
    def openai(self):
        import openai  # `make test-gpu` runs where it may be absent.

        return openai.OpenAI(
            base_url=f"{self.url}/v1", api_key=self.key or "none", max_retries=0, timeout=120
        )

    @cached_property
    def http(self):
        headers = {"authorization": f"Bearer {self.key}"} if self.key else {}
        return httpx2.Client(base_url=self.url, headers=headers, timeout=120)

    def load(self):
        return self.http.get("/v1/pipeline/load").json()

    def said(self, pattern):
        """Wait until the log matches `pattern`, and return the match."""

        def found():
            ended = self.process.poll() is not None
            match = re.search(pattern, self.log.read_text())
            assert match or not ended, self.log.read_text()
            return match

        eventually(found, 240)
        return found()


@contextmanager
def serving(config, *flags, ready=True, env=None, cwd=None):
    """Run `omnistage serve`. `config` is a mapping, or whatever the command takes."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        if isinstance(config, dict):
            (folder / "pipeline.yaml").write_text(json.dumps(config, default=str))
            config = folder / "pipeline.yaml"
        command = [sys.executable, "-m", "omnistage", "serve", config, "--port", "0", *flags]
        with (folder / "log").open("w") as log:
            process = subprocess.Popen(
                command, stdout=log, stderr=log, env=os.environ | (env or {}), cwd=cwd
            )
        key = flags[flags.index("--api-key") + 1] if "--api-key" in flags else None
        server = Server(key=key, process=process, log=folder / "log")
        try:
            server.url = server.said(rf"{'ready' if ready else 'listening'} at (\S+?)[:;] ")[1]
            yield server
        finally:
            process.send_signal(signal.SIGTERM)
            try:
                process.wait(60)
            finally:
                process.kill()


def serving_voice_chat(*flags):
    """Serve `voice_chat` with Piper's noise off, so that a text always gives the same samples.

    The noise takes no seed, and with it whisper-tiny mishears a word in about 2% of short answers.
    """
    return serving("voice_chat", "--set", "voice.defaults.steady=true", *flags)


def inlined(config):
    """Return a config whose stages are inline, unless one says otherwise."""
    if isinstance(config, dict):
        config = Source(json.loads(json.dumps(config, default=str)), "pipeline.yaml", Path.cwd())
    source = read_source(config)
    for stage in source.data["stages"].values():
        stage.setdefault("inline", True)
    return source


@contextmanager
def listening(app, lifespan="on"):
    """Run an ASGI application under uvicorn on a thread. Yields its URL and its event loop."""
    settings = {"lifespan": lifespan, "log_config": None, "timeout_keep_alive": 600}
    web = uvicorn.Server(uvicorn.Config(app, **settings))
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()
    listener = socket.create_server(("127.0.0.1", 0), backlog=2048)
    # Unlike uvloop, asyncio leaves Nagle's algorithm on here, which delays each response by 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    running = asyncio.run_coroutine_threadsafe(web.serve([listener]), loop)
    try:
        yield url, loop
    finally:
        web.should_exit, web.force_exit = True, lifespan == "off"
        running.result(60)
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


@contextmanager
def embedded(config, api_keys=(), admin_key=None, ready=True):
    """Serve a config, or a list of them, from a thread of this process and with inline stages.

    That saves the imports of a new process, for tests whose claim is not about one.
    """
    sources = [*map(inlined, config if isinstance(config, list) else [config])]
    app = create_app(sources, api_keys=api_keys, admin_key=admin_key)
    with listening(app, lifespan="off") as (url, loop):
        try:
            starting = asyncio.run_coroutine_threadsafe(app.server.start(), loop)
            if ready:
                starting.result(240)
            yield Server(url, next(iter(api_keys), None))
        finally:
            asyncio.run_coroutine_threadsafe(app.server.close(), loop).result(60)


def step(name, **options):
    return {
        "type": "function",
        "call": f"{Path(__file__).with_name('server_steps.py')}:{name}",
        **options,
    }


def user(content):
    return [{"role": "user", "content": content}]


def png(image, **options):
    image.save(file := io.BytesIO(), "PNG", **options)
    return file.getvalue()


def url_of(data, kind="image/png"):
    return f"data:{kind};base64,{base64.b64encode(data).decode()}"


def content(text):
    """Decode a `data:` URL, or plain base64."""
    return base64.b64decode(text.rpartition(",")[2])


def picture(text):
    return Image.open(io.BytesIO(content(text)))


def events(response):
    """Yield the data of a stream's events as they arrive."""
    lines = (line.removeprefix("data: ") for line in response.iter_lines() if line[:5] == "data:")
    return (line if line == "[DONE]" else json.loads(line) for line in lines)


def refusal(response, status=400):
    """Check an error response's status and shape, and return its message."""
    assert response.status_code == status, response.text
    assert response.json()["error"].keys() == {"message", "type", "param", "code"}
    return response.json()["error"]["message"]


@contextmanager
def unanswered(server, path, body):
    """A client that sends a request, reads nothing, and leaves when the block ends."""
    data, address = json.dumps(body).encode(), httpx2.URL(server.url)
    head = f"POST {path} HTTP/1.1\r\nhost: localhost\r\ncontent-length: {len(data)}\r\n\r\n"
    with socket.create_connection((address.host, address.port)) as connection:
        connection.sendall(head.encode() + data)
        yield connection


def talker(folder, top=None, **options):
    defaults = {"gate": folder / "gate", "log": folder / "log"}
    stages = {"f": step("talk", defaults=defaults, **options)}
    return {"stages": stages, "serve": {"routes": {"chat": {"stage": "f"}}}, **(top or {})}


def chat(server, text, **fields):
    return server.openai.chat.completions.create(model="pipeline", messages=user(text), **fields)


def metric(server, name, **labels):
    families = text_string_to_metric_families(server.http.get("/metrics").text)
    samples = (sample for family in families for sample in family.samples)
    found = (
        s for s in samples if s.name == f"omnistage_{name}" and labels.items() <= s.labels.items()
    )
    return sum(sample.value for sample in found)


def ask(server, key, method, path, **options):
    headers = {"authorization": f"Bearer {key}"} if key else {}
    return server.http.request(method, path, headers=headers, **options)


def generate(server, **params):
    """Give parameters to the stage `keywords` of the fixture `keyed`."""
    body = {"inputs": "x", "params": {"keywords": params}, "outputs": ["keywords"]}
    return ask(server, "a", "POST", "/v1/generate", json=body)


def send(server, inputs=None, **params):
    return server.http.post("/v1/generate", json={"inputs": inputs or {}, "params": params})
