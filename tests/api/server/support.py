"""A real `omnistage serve` process, and clients for it."""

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
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import httpx2
import openai
from PIL import Image

from tests.support import eventually


@dataclass
class Server:
    process: subprocess.Popen
    log: Path
    url: str = ""
    key: str | None = None

    @cached_property
    def openai(self):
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
        """Waits until its log has this."""

        def found():
            ended = self.process.poll() is not None
            match = re.search(pattern, self.log.read_text())
            assert match or not ended, self.log.read_text()
            return match

        eventually(found, 240)
        return found()


@contextmanager
def serving(config, *flags, ready=True, env=None, cwd=None):
    """`config` is a mapping, or whatever the command takes."""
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
        server = Server(process, folder / "log", key=key)
        try:
            server.url = server.said(rf"{'ready' if ready else 'listening'} at (\S+?)[:;] ")[1]
            yield server
        finally:
            process.send_signal(signal.SIGTERM)
            try:
                process.wait(60)
            finally:
                process.kill()


def step(name, **options):
    return {"type": "function", "call": f"{Path(__file__).with_name('steps.py')}:{name}", **options}


def user(content):
    return [{"role": "user", "content": content}]


def png(image, **options):
    image.save(file := io.BytesIO(), "PNG", **options)
    return file.getvalue()


def url_of(data, kind="image/png"):
    return f"data:{kind};base64,{base64.b64encode(data).decode()}"


def content(text):
    """Of a `data:` URL, or of plain base64."""
    return base64.b64decode(text.rpartition(",")[2])


def picture(text):
    return Image.open(io.BytesIO(content(text)))


def events(response):
    """The data of a stream's events, as they come."""
    lines = (line.removeprefix("data: ") for line in response.iter_lines() if line[:5] == "data:")
    return (line if line == "[DONE]" else json.loads(line) for line in lines)


def refusal(response, status=400):
    """Its message, once its shape has been checked."""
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
