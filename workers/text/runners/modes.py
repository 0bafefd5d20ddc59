"""Chooses a model's runner, and names its mode, which says what its requests share."""

from typing import Any, NamedTuple

from PIL import Image

from ....stages.types.text import TextOptions
from ....transport.errors import ConfigError
from ...model.linear import is_native
from ..generation_config import needs_generate
from ..input.prompt import PromptEncoder
from ..sequence import Sequence
from .graphs import DecodeGraphs
from .merged import MergedRunner
from .merged_probe import probe_merged
from .packed import PackedRunner
from .packed_probe import Layout, probe_images, probe_packed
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
    try:
        layout = _packed_layout(model, encoder)
        mode = Mode("packed", PackedRunner(model, layout.cache), layout=layout)
    except Unservable as why:
        mode = _merged_mode(model, encoder, str(why))
    runner = mode.runner
    if options.prefill_chunk and isinstance(runner, MergedRunner) and not runner.chunks:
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


def _packed_layout(model: Any, encoder: PromptEncoder) -> Layout:
    if name := needs_generate(model.generation_config):
        raise Unservable(f"its generation config sets `{name}`")
    if model.config.is_encoder_decoder:
        raise Unservable("it is an encoder-decoder model")
    layout, vision = probe_packed(model, encoder.max_length), encoder.vision
    try:
        if vision.processor:
            probe_images(model, layout, _image_example(encoder))
    except Unservable as why:
        if vision.primary:
            raise
        vision.disable(f"{why}; `vision: true` serves them")
    return layout


def _merged_mode(model: Any, encoder: PromptEncoder, reason: str) -> Mode:
    try:
        with_image = _image_example(encoder) if encoder.vision.processor else None
    except Unservable:
        with_image = None
    runner, overlaps = probe_merged(model, encoder.max_length, with_image)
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


def _image_example(encoder: PromptEncoder) -> Sequence:
    """Return a short prompt with an image, for the probes."""
    processor = encoder.vision.processor
    image = Image.radial_gradient("L").resize((256, 64)).convert("RGB")  # Flat, so few tiles.
    parts = [{"type": "image"}, {"type": "text", "text": "What is this?"}]
    try:
        if processor.chat_template:
            text = processor.apply_chat_template([{"role": "user", "content": parts}])
        else:
            text = f"{getattr(processor, 'boi_token', getattr(processor, 'image_token', ''))} A"
        inputs = encoder.process_images(text, [image])
    except Exception as error:
        raise Unservable(f"no example with an image could be made: {error}") from error
    return Sequence(inputs["input_ids"][0].tolist(), inputs=inputs)
