"""Applies the `ip_adapter` and `textual_inversion` options, through diffusers' own loaders."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from diffusers.loaders.textual_inversion import load_textual_inversion_state_dicts

from ....stages.types.diffusion_loading import SOURCE_KEYS, LoadingOptions
from ....transport.errors import ConfigError, unknown
from ...checkpoints.pins import pinned
from ...model.checks import parameters
from ...runtime.device.memory import is_out_of_memory
from .components import HUB_KEYS

_FILE_KEYS = ("subfolder", "weight_name")
# An embedding for SDXL has a part for each text encoder, and the loader takes one part at a time.
_SDXL_PARTS = {"clip_l": "", "clip_g": "_2"}


def load_addons(pipe: Any, options: LoadingOptions) -> None:
    for given in options.addons("textual_inversion"):
        with _explained("textual_inversion", pipe, [given]):
            _load_embedding(pipe, dict(given))
    if adapters := options.addons("ip_adapter"):
        with _explained("ip_adapter", pipe, adapters):
            _load_ip_adapters(pipe, adapters)


@contextmanager
def _explained(option: str, pipe: Any, entries: list[dict[str, Any]]) -> Iterator[None]:
    """Check the entries' keys, which the loaders would ignore, and name the option in an error."""
    if not (loader := getattr(pipe, f"load_{option}", None)):
        raise ConfigError(f"{option}: diffusers has no such loader for {type(pipe).__name__}")
    known = {*parameters(loader), *HUB_KEYS, *_FILE_KEYS}
    for key in {key for given in entries for key in given} - known:
        raise ConfigError(f"{option}: {unknown('key', key, known)}")
    try:
        yield
    except Exception as error:
        if isinstance(error, ConfigError) or is_out_of_memory(error):
            raise
        raise ConfigError(f"{option}: {type(error).__name__}: {error!s:.600}") from error


def _load_ip_adapters(pipe: Any, adapters: list[dict[str, Any]]) -> None:
    """Load all adapters in one call, because each call replaces those before it."""
    source = SOURCE_KEYS["ip_adapter"]
    arguments: dict[str, Any] = {"subfolder": ""}
    for given in adapters:
        for key, value in given.items():
            if key not in (source, *_FILE_KEYS) and arguments.setdefault(key, value) != value:
                raise ConfigError(f"ip_adapter: the adapters must all have the same `{key}`")
    if len(adapters) == 1:
        arguments |= adapters[0]
    else:
        arguments |= {
            key: [each.get(key, "") for each in adapters] for key in (source, *_FILE_KEYS)
        }
    if "image_encoder_dtype" in parameters(pipe.load_ip_adapter):
        arguments["image_encoder_dtype"] = pipe.dtype  # Flux's loader would use float16.
    if len(sources := {each[source] for each in adapters}) == 1:
        arguments = pinned(sources.pop(), arguments)
    pipe.load_ip_adapter(**arguments)


def _load_embedding(pipe: Any, given: dict[str, Any]) -> None:
    """Load one entry, whose `tokenizer` and `text_encoder` are names of components."""
    source, token = given.pop(SOURCE_KEYS["textual_inversion"]), given.pop("token", None)
    targets = {
        key: pipe.components[given.pop(key)]
        for key in ("tokenizer", "text_encoder")
        if key in given
    }
    (tensors,) = load_textual_inversion_state_dicts([source], **pinned(source, given))
    if not (isinstance(tensors, dict) and tensors.keys() == _SDXL_PARTS.keys()):
        pipe.load_textual_inversion(tensors, token, **targets)
        return
    for part, suffix in _SDXL_PARTS.items():
        both = {key: getattr(pipe, key + suffix) for key in ("tokenizer", "text_encoder")}
        pipe.load_textual_inversion(tensors[part], token, **both)
