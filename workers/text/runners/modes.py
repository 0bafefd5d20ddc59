"""Chooses a model's runner, and names its mode, which says what its requests share."""

from typing import Any, NamedTuple

from ....stages.types.text import TextOptions
from ....transport.errors import ConfigError
from ...model.linear import is_native
from ..generation_config import needs_generate
from ..input.prompt import PromptEncoder
from ..messages import ARGUMENTS
from .encoders_probe import Examples, probe_media
from .graphs import DecodeGraphs
from .merged import MergedRunner
from .merged_probe import probe_merged
from .packed import PackedRunner
from .packed_probe import Layout, probe_after_media, probe_packed
from .runner import Runner
from .trial import Unservable


class Mode(NamedTuple):
    """How a model runs: `packed`, `layers`, `linear` or `exclusive`, and why not a faster way."""

    name: str
    runner: Runner
    reason: str = ""
    layout: Layout | None = None  # Only the mode `packed` has one.


def choose_mode(model: Any, encoder: PromptEncoder, options: TextOptions) -> Mode:
    """Return the fastest mode that passes its probe. Refuse the options that it would ignore."""
    examples = probe_media(model, encoder.media)
    try:
        layout = _packed_layout(model, encoder, examples)
        mode = Mode("packed", PackedRunner(model, layout.cache), layout=layout)
    except Unservable as why:
        mode = _merged_mode(model, encoder, str(why))
    runner = mode.runner
    reads_whole = isinstance(runner, MergedRunner) and not runner.chunks
    if options.prefill_chunk and reads_whole and not encoder.media.kinds:
        raise ConfigError(
            "prefill_chunk: has no effect, as this model reads a prompt in one forward"
        )
    runner.chunk = options.prefill_chunk or (128 if model.device.type == "cpu" else 512)
    if uses_graphs(model, options, mode.name) and isinstance(runner, PackedRunner):
        runner.graphs = DecodeGraphs(model, runner.cache)
    return mode


def uses_graphs(model: Any, options: TextOptions, mode: str) -> bool:
    """Decide on replaying decode steps. An extension turns the default off: graphs skip hooks."""
    devices = {weight.device for weight in model.parameters()}
    able = mode == "packed" and options.rank_count == 1 and len(devices) == 1
    on_cuda = model.device.type == "cuda"
    if options.cuda_graphs is None:
        return able and (on_cuda or is_native(model)) and not options.worker_extension
    if options.cuda_graphs and not (able and on_cuda):
        raise ConfigError("cuda_graphs: needs the mode `packed`, on one CUDA device")
    return options.cuda_graphs


def _packed_layout(model: Any, encoder: PromptEncoder, examples: Examples) -> Layout:
    if name := needs_generate(model.generation_config):
        raise Unservable(f"its generation config sets `{name}`")
    if model.config.is_encoder_decoder:
        raise Unservable("it is an encoder-decoder model")
    layout = probe_packed(model, encoder.max_length)
    for kind, example in examples.items():
        try:
            if isinstance(example, Exception):
                raise Unservable(f"no example with {ARGUMENTS[kind]} could be made: {example}")
            probe_after_media(model, layout, ARGUMENTS[kind], example)
        except Unservable as why:
            if encoder.media.primary:
                raise
            encoder.media.disable(kind, f"{why}; `vision: true` serves them")
    return layout


def _merged_mode(model: Any, encoder: PromptEncoder, reason: str) -> Mode:
    runner, overlaps = probe_merged(model, encoder.max_length)
    if not overlaps:
        return Mode("exclusive", runner, f"{reason}; requests that overlap disturb each other")
    merger = runner.merger
    name = "linear" if merger.stackable.keys().isdisjoint(merger.layers) else "layers"
    if demoted := next((layer for layer in merger.layers if layer in merger.demoted), None):
        path = next(path for path, module in model.named_modules() if module is demoted)
        reason += (
            f"; {path} and layers like it are shared only in part, as {merger.demoted[demoted]}"
        )
    return Mode(name, runner, reason)
