"""schemathesis against the document of a real pipeline's server."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from transformers import AutoTokenizer

from tests import families
from tests.support import PAINTER
from tests.support.server import embedded, step
from tests.support.text import SMALL_VOCAB, save_tiny

EXAMPLES = os.environ.get("FUZZ_EXAMPLES", "40")


@pytest.mark.system
@pytest.mark.timeout(900)
def test_no_request_that_the_document_suggests_or_forbids_gets_a_5xx(tmp_path, monkeypatch):
    wan = families.FAMILIES["wan"]
    wan.build().save_pretrained(tmp_path / "wan")
    writer = save_tiny("Qwen3", tmp_path / "writer", vocab_size=SMALL_VOCAB)
    # The fuzzer's usual prompt is empty. With a BOS token, a completion can still run on that.
    AutoTokenizer.from_pretrained(writer, add_bos_token=True).save_pretrained(writer)
    text = {"inputs": {"prompt": "request.prompt"}}
    model = {"device": "cpu", "inline": True, **text}
    small = {"num_inference_steps": 2, "height": 16, "width": 16, "max_sequence_length": 8}
    stages = {
        "writer": {"type": "text", "model": writer, **model},
        "painter": {"type": "diffusion", "model": PAINTER, "defaults": small, **model},
        "filmer": {"type": "diffusion", "model": tmp_path / "wan", **model},
        "voice": step("tone", inputs={"text": "writer.text"}),
    }
    stages["writer"] |= {"max_model_len": 160, "defaults": {"max_tokens": 4}}
    stages["filmer"] |= {"defaults": wan.defaults | small}
    limits = {"max_pixels": 64 * 64, "max_steps": 4, "max_frames": 9, "max_n": 2}
    monkeypatch.chdir(tmp_path)  # The admin routes are given relative paths.
    # A random name is a valid hub id for an adapter, and must not be looked up.
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with embedded({"stages": stages, "serve": limits}, admin_key="root") as server:
        command = [
            Path(sys.executable).with_name("schemathesis"),
            "run",
            f"{server.url}/openapi.json",
            "--checks",
            "not_a_server_error,content_type_conformance,response_schema_conformance",
            "--phases",
            "coverage,fuzzing",
            "--max-examples",
            EXAMPLES,
            "--seed",
            "1",
            "--generation-database",
            "none",
            "--suppress-health-check",
            "all",
            "--continue-on-failure",
            "--no-shrink",
            "--request-timeout",
            "120",
            # Valid calls to these would start processes, write traces, or put a stage to sleep.
            "--exclude-path-regex",
            "scale|restart|sleep|profile/start",
            "--header",
            "Authorization: Bearer root",
        ]
        fuzzed = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert fuzzed.returncode == 0, fuzzed.stdout + fuzzed.stderr
        metrics = server.http.get("/metrics").text
    for route in ("generate", "chat/completions", "completions", "images/generations", "videos"):
        assert f'requests_total{{outcome="done",route="/v1/{route}"}}' in metrics
