"""The process of `omnistage download`: builds one stage's engine, which downloads what it needs.

The stage's `Load` comes on standard input. The commits that it used, or the error, go to standard
output as JSON. A model stage is built on the CPU and without its weights; see `weightless.py`."""

import json
import logging
import os
import signal
import sys
import traceback
import warnings

import msgspec
from msgspec import structs

from ...stages.callables import find, own_the_process
from ...stages.options.common import ModelOptions, StageOptions
from ...stages.options.edges import code_in
from ...stages.pins import hub_pins
from ...stages.types.openai import OpenAIOptions
from ...stages.types.text import TextOptions
from ...transport.codec import Codec
from ...transport.errors import OmniError
from ...transport.messages import Load
from . import pins

# The options and `load_kwargs` that name no file. Most of them need a GPU, or the real weights.
_RUN_OPTIONS = (
    "parallel",
    "quantization",
    "cuda_graphs",
    "attention",
    "cache",
    "compile",
    "offload",
)
_RUN_KWARGS = ("attn_implementation", "device_map", "quantization_config", "local_files_only")


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Python would wait for the download threads.
    answer, verbose = os.fdopen(os.dup(1), "w"), "-v" in sys.argv
    os.dup2(2 if verbose else os.open(os.devnull, os.O_WRONLY), 1)  # For what the stage prints.
    if not verbose:  # The hub's progress bars and errors still show.
        logging.disable(logging.WARNING)
        warnings.simplefilter("ignore")
    (load,) = Codec(local=False).decode(sys.stdin.buffer.read())
    assert isinstance(load, Load)
    own_the_process()
    sys.path += [path for path in load.import_path if path not in sys.path]
    pins.adopt({})
    try:
        _fetch(msgspec.convert(load.options, find("type", load.kind)), load.threads)
        json.dump({"commits": hub_pins(pins.current())}, answer)
    except Exception as error:
        kind = "" if isinstance(error, OmniError) else f"{type(error).__name__}: "
        json.dump({"error": f"{kind}{error}", "traceback": traceback.format_exc()}, answer)
    answer.close()
    sys.stdout.flush()
    os._exit(0)  # An orderly exit would wait for the stage's threads.


def _fetch(options: StageOptions, threads: int) -> None:
    # A module may download something when it is imported.
    wiring = code_in(options.conditions.values(), options.edges.values())
    for call in filter(None, [options.worker_extension, *wiring]):
        find("code", call)
    if isinstance(options, OpenAIOptions):  # Its engine would only wait for its server.
        return
    engine_class = find("type", options.engine_source())
    if not isinstance(options, ModelOptions):
        engine_class(options, threads).shut_down()
        return
    from .weightless import until_a_model_runs  # Imports torch.

    with until_a_model_runs():
        engine_class(_for_any_machine(options), threads)
    if isinstance(options, TextOptions) and options.lora_path:
        _fetch_peft_adapter(options.lora_path)  # A text engine tries its model out before that.


def _for_any_machine(options: ModelOptions) -> ModelOptions:
    """Return options that load the same files, and need no GPU."""
    fields = (field for field in structs.fields(options) if field.name in _RUN_OPTIONS)
    defaults = {
        each.name: each.default_factory() if each.default is msgspec.NODEFAULT else each.default
        for each in fields
        if not each.required
    }
    kwargs = {key: value for key, value in options.load_kwargs.items() if key not in _RUN_KWARGS}
    # In float32, an engine would prepack a copy of the weights.
    return structs.replace(options, device="cpu", dtype="bfloat16", load_kwargs=kwargs, **defaults)


def _fetch_peft_adapter(source: str) -> None:
    from peft import PeftConfig, load_peft_weights

    if not os.path.isabs(source):
        kwargs = pins.pinned(source, {})
        PeftConfig.from_pretrained(source, **kwargs)
        load_peft_weights(source, device="cpu", **kwargs)


if __name__ == "__main__":
    main()
