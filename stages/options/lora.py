"""LoRA adapters as orchestrator and workers see them: choosing one, and finding its file."""

from pathlib import Path
from typing import Any

from msgspec import Struct

from ...transport.errors import InvalidRequest
from .common import WEIGHT_FILES, Scale
from .convert import convert, plain

AT_START = "default"  # The name of the adapter that `lora_path` loads.
PEFT_CONFIG = "adapter_config.json"
Choice = dict[str, Scale] | str

# The file names under which peft and diffusers save an adapter, best first.
_USUAL_STEMS = ("adapter_model", "pytorch_lora_weights")
# What trainers save beside an adapter.
_NOT_ADAPTERS = ("optimizer", "scheduler", "scaler", "rng_state", "training_args")


class Lora(Struct, frozen=True):
    """An adapter on one replica. One that is not `loaded` is read again when it is next used."""

    name: str
    path: str
    pinned: bool
    loaded: bool
    requests: int  # The requests that are running with it.
    unmatched_keys: list[str]  # Keys in its file for which the model has no layer.


class _Chosen(Struct):
    """Wraps a choice, so that `convert` names `lora` in its errors."""

    lora: Choice


def scales(choice: Any) -> dict[str, float]:
    """Check a request's `lora`, and return each adapter's scale."""
    if isinstance(choice, dict):
        choice = {name: plain(scale) for name, scale in choice.items()}
    chosen = convert({"lora": choice}, _Chosen, InvalidRequest).lora
    return {chosen: 1.0} if isinstance(chosen, str) else chosen


def adapter_file(path: Path) -> Path:
    """Return the file of weights that a local file or folder stands for."""
    if not path.is_dir():
        return path
    files = [f for f in path.iterdir() if f.suffix in WEIGHT_FILES and f.is_file()]
    files = [f for f in files if not f.name.startswith((".", *_NOT_ADAPTERS))]
    files.sort(key=lambda file: (file.suffix != ".safetensors", file.name))
    if usual := [file for stem in _USUAL_STEMS for file in files if file.stem == stem]:
        return usual[0]
    if len(files) != 1:
        found = ", ".join(file.name for file in files) or "none"
        raise InvalidRequest(f"expected one file of weights in {path}, and found {found}")
    return files[0]
