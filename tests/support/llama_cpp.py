"""llama.cpp's own server, for tests to kill and start again."""

import subprocess
from pathlib import Path

import httpx2

from benchmarks.llama_cpp import server_program
from benchmarks.peers.programs import free_port
from tests.support import eventually


class Server:
    """One llama-server on 127.0.0.1. It can be killed, and started again on the same port."""

    def __init__(self, weights, log, *, slots, context, key):
        program = server_program()
        port = free_port()
        self.url = f"http://127.0.0.1:{port}/v1"
        self._root = f"http://127.0.0.1:{port}"
        self._key = key
        self._log = Path(log)
        self._process = None
        self._command = [
            *(program, "--model", weights, "--alias", "smol", "--api-key", key, "--offline"),
            *("--host", "127.0.0.1", "--port", port, "--threads", 1, "--cache-ram", 0),
            *("--parallel", slots, "--ctx-size", slots * context),
            *("--cache-type-k", "f32", "--cache-type-v", "f32", "--flash-attn", "off"),
        ]

    def start(self):
        with self._log.open("ab") as log:
            self._process = subprocess.Popen(map(str, self._command), stdout=log, stderr=log)

    def wait(self):
        eventually(self._answers, 120)

    def _answers(self):
        assert self._process.poll() is None, self._log.read_text()
        try:
            return self.call("GET", "/health").is_success
        except httpx2.TransportError:
            return False

    def kill(self):
        if self._process:
            self._process.kill()
            self._process.wait()

    def call(self, method, path, **body):
        headers = {"Authorization": f"Bearer {self._key}"}
        return httpx2.request(
            method, self._root + path, json=body or None, headers=headers, timeout=120
        )

    def slots(self):
        return self.call("GET", "/slots").json()
