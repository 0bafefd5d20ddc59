"""What both sides know of LoRA adapters: how a request chooses them, and which files make one."""

from pathlib import Path
from typing import Any

from msgspec import Struct

from ...transport.errors import InvalidRequest
from .common import WEIGHT_FILES, Scale
from .convert import convert, plain

AT_START = "default"  # the name of the adapter that `lora_path` gives
PEFT_CONFIG = "adapter_config.json"
Choice = dict[str, Scale] | str

# What peft and diffusers save an adapter as, best first; then what trainers save beside it.
_USUAL_STEMS = ("adapter_model", "pytorch_lora_weights")
_NOT_ADAPTERS = ("optimizer", "scheduler", "scaler", "rng_state", "training_args")


class Lora(Struct, frozen=True):
    """An adapter on one replica. One that is not `loaded` is read again when it is next used."""

    name: str
    path: str
    pinned: bool
    loaded: bool
    requests: int  # running with it
    unmatched_keys: list[str]  # of its file, for which the model has no layer


class _Chosen(Struct):
    lora: Choice


def scales(choice: Any) -> dict[str, float]:
    """A request's `lora`, checked."""
    if isinstance(choice, dict):
        choice = {name: plain(scale) for name, scale in choice.items()}
    chosen = convert({"lora": choice}, _Chosen, InvalidRequest).lora
    return {chosen: 1.0} if isinstance(chosen, str) else chosen


def adapter_file(path: Path) -> Path:
    """The file of weights that a local path stands for."""
    if not path.is_dir():
        return path
    files = sorted(
        (file for file in path.iterdir() if file.suffix in WEIGHT_FILES and file.is_file()),
        key=lambda file: (file.suffix != ".safetensors", file.name),
    )
    files = [file for file in files if not file.name.startswith((".", *_NOT_ADAPTERS))]
    if usual := [file for stem in _USUAL_STEMS for file in files if file.stem == stem]:
        return usual[0]
    if len(files) != 1:
        found = ", ".join(file.name for file in files) or "none"
        raise InvalidRequest(f"expected one file of weights in {path}, and found {found}")
    return files[0]
