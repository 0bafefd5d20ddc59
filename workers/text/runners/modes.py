"""Chooses a model's mode, which is the kind of runner that serves it."""

import logging
from typing import Any, NamedTuple

from PIL import Image

from ....stages.types.text import TextOptions
from ....transport.errors import ConfigError
from ..generation_config import needs_generate
from ..input.prompt import PromptEncoder
from ..sequence import Sequence
from .cuda_graphs import DecodeGraphs
from .packed import PackedRunner
from .padded import PaddedRunner
from .probe import Layout, Unservable, can_interleave, probe_images, probe_packed, probe_padded
from .runner import Runner
from .slots import Slots
from .stock import StockRunner

log = logging.getLogger(__name__)


class Mode(NamedTuple):
    """How a model runs: `packed`, `padded` or `stock`, and the reason for any limit."""

    name: str
    reason: str = ""
    layout: Layout | None = None  # Only the mode `packed` has one.
    interleaves: bool = True

    def token_bytes(self, model: Any) -> int:
        """Return the size of one token's KV. Outside `packed`, this is an upper estimate."""
        if self.layout:
            return self.layout.token_bytes
        config = model.config.get_text_config()
        layers = getattr(config, "num_hidden_layers", 1)
        width = getattr(config, "hidden_size", 0) or model.get_input_embeddings().weight.shape[1]
        return int(2 * layers * width * model.dtype.itemsize)

    def runner(self, model: Any, options: TextOptions, slots: Slots) -> Runner:
        """Build the mode's runner, and refuse the options that this mode would ignore."""
        if options.prefill_chunk and self.name != "packed":
            raise ConfigError(f"prefill_chunk: has no effect in the mode `{self.name}`")
        uses_graphs = self.uses_graphs(model, options)
        if self.name != "packed":
            return PaddedRunner(model) if self.name == "padded" else StockRunner(model)
        chunk = options.prefill_chunk or (128 if model.device.type == "cpu" else 512)
        runner = PackedRunner(model, slots, chunk)
        runner.graphs = DecodeGraphs(model, slots.cache) if uses_graphs else None
        return runner

    def uses_graphs(self, model: Any, options: TextOptions) -> bool:
        """Decide on CUDA graphs. An extension turns the default off: graphs skip its hooks."""
        devices = {weight.device for weight in model.parameters()}
        able = self.name == "packed" and options.rank_count == 1
        able &= model.device.type == "cuda" and len(devices) == 1
        if options.cuda_graphs is None:
            return able and not options.worker_extension
        if options.cuda_graphs and not able:
            raise ConfigError("cuda_graphs: needs the mode `packed`, on one CUDA device")
        return options.cuda_graphs


def choose_mode(model: Any, encoder: PromptEncoder) -> Mode:
    """Return the fastest mode that passes its probe."""
    vision = encoder.vision
    try:
        if name := needs_generate(model.generation_config):
            raise Unservable(f"its generation config sets `{name}`")
        if model.config.is_encoder_decoder:
            if vision.processor:
                raise Unservable("its encoder takes images")
            ragged = probe_padded(model)
            return Mode("padded", "" if ragged else "only answers of equal length share a step")
        layout = probe_packed(model, encoder.max_length)
        try:
            if vision.processor:
                probe_images(model, _image_example(encoder))
        except Unservable as why:
            if vision.primary:
                raise
            vision.disable(f"{why}; `vision: true` serves them, with no shared steps")
        return Mode("packed", layout=layout)
    except Unservable as why:
        interleaves = can_interleave(model)
        reason = str(why) if interleaves else f"{why}; it serves one request at a time"
        log.warning("each request runs by itself on a stock cache: %s", reason)
        return Mode("stock", reason, interleaves=interleaves)


def _image_example(encoder: PromptEncoder) -> Sequence:
    """Return a short prompt with an image, for `probe_images`."""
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
    return Sequence(inputs["input_ids"][0].tolist(), inputs=inputs, ignore_eos=True)
