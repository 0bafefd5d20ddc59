"""The pipelines that the soak serves. Their stores and caches are small, so that they soon fill."""

import json
from pathlib import Path
from typing import Any

from ..chaos.graphs import MODEL
from ..chaos.graphs import STEPS as CHAOS_STEPS
from ..chaos.model import TOKEN_BYTES

STEPS = Path(__file__).with_name("steps.py")


def write_configs(folder: Path, model: str) -> list[Path]:
    """Write a config for each pipeline, and return the files. `model` is the tiny Llama."""

    def function(file: Path, name: str, **options: Any) -> dict[str, Any]:
        return {"type": "function", "call": f"{file}:{name}", **options}

    talk = {
        "listener": function(STEPS, "hear", inputs={"audio": "request.audio"}),
        "writer": {
            "type": "text",
            "model": model,
            **MODEL,
            "kv_cache_memory": 1024 * TOKEN_BYTES,
            "inputs": {"prompt": "listener.value"},
            "defaults": {"temperature": 0, "max_tokens": 8},
        },
        "voice": function(STEPS, "speak", inputs={"text": "writer.text"}),
    }
    writer = talk["writer"] | {"inputs": {"prompt": "request.prompt"}}  # One process serves both.
    chat = {
        "writer": writer,
        "branch": function(
            CHAOS_STEPS,
            "branch",
            inputs={"text": "writer.text"},
            calls=["writer", "paint", "judge"],
        ),
        "paint": function(CHAOS_STEPS, "paint", batched=True),
        "judge": function(CHAOS_STEPS, "judge", reuse=True),
    }
    defaults = {"num_inference_steps": 2, "height": 32, "width": 32, "max_sequence_length": 8}
    configs = {
        "talk": {"stages": talk, "serve": {"routes": {"transcriptions": {"stage": "listener"}}}},
        "chat": {
            "stages": chat,
            "outputs": ["writer", "branch"],
            "result_cache": str(folder / "results"),
            "result_cache_size": "4MiB",
            "serve": {"max_stored_responses": "96KiB"},
        },
        "pictures": {
            "stages": {
                "painter": {
                    "type": "diffusion",
                    "model": "omnistage:painter",
                    **MODEL,
                    "defaults": defaults,
                }
            },
            "serve": {"max_stored": "96KiB"},
        },
        "vectors": {"stages": {"embedder": {"type": "embedding", "model": model, **MODEL}}},
    }
    for name, config in configs.items():
        (folder / f"{name}.yaml").write_text(json.dumps(config))
    return [folder / f"{name}.yaml" for name in configs]
