"""Picks what runs a model, and says what that cannot do."""

import logging
from dataclasses import dataclass
from typing import Any

from PIL import Image

from ....stages.types.text import TextOptions
from ....transport.errors import ConfigError
from ..input.prompt import Prompter
from ..loading import Vision
from ..sequence import Runner, Sequence
from .cuda_graphs import cuda_graph
from .packed import PackedRunner
from .padded import PaddedRunner
from .probe import Layout, Unservable, probe, probe_images, probe_padded
from .stock import StockRunner, can_take_turns

log = logging.getLogger(__name__)


@dataclass
class Mode:
    name: str
    reason: str = ""
    layout: Layout | None = None  # of a packed model
    takes_turns: bool = True
    sharded: bool = False

    def token_bytes(self, model: Any) -> int:
        if self.layout:
            return self.layout.token_bytes
        config = model.config.get_text_config()
        layers = getattr(config, "num_hidden_layers", 1)
        width = getattr(config, "hidden_size", 0) or model.get_input_embeddings().weight.shape[1]
        return int(2 * layers * width * model.dtype.itemsize)  # as if none were shared

    def runner(self, model: Any, options: TextOptions, capacity: int) -> Runner:
        record = cuda_graph if self.records(model, options) else None
        if self.name == "packed":
            chunk = options.prefill_chunk or (128 if model.device.type == "cpu" else 512)
            return PackedRunner(model, capacity, options.prefix_reuse, chunk, record)
        return PaddedRunner(model) if self.name == "padded" else StockRunner(model)

    def records(self, model: Any, options: TextOptions) -> bool:
        """Whether it decodes with CUDA graphs, which would leave out an extension's hooks."""
        placed = {weight.device for weight in model.parameters()}
        able = self.name == "packed" and options.rank_count == 1
        able &= model.device.type == "cuda" and len(placed) == 1
        if options.cuda_graphs and not able:
            raise ConfigError("cuda_graphs: needs the mode `packed`, on one CUDA device")
        wanted = (
            not options.worker_extension if options.cuda_graphs is None else options.cuda_graphs
        )
        return able and wanted

    @property
    def cache_refusal(self) -> str:
        if self.sharded:
            return "cannot go with `parallel.tensor`: each rank holds only its own heads"
        if self.layout is None:
            return f"it needs the mode `packed`, and this model runs as `{self.name}`"
        return "the model's layers differ in shape" if len(set(self.layout.layers)) > 1 else ""


def choose_mode(model: Any, vision: Vision, prompter: Prompter) -> Mode:
    try:
        if model.config.is_encoder_decoder:
            if vision.processor:
                raise Unservable("its encoder takes images")
            ragged = probe_padded(model)
            return Mode("padded", "" if ragged else "only answers of equal length share a step")
        layout = probe(model, prompter.length)
        try:
            if vision.processor:
                probe_images(model, _example(vision, prompter))
        except Unservable as why:
            if vision.leads:
                raise
            vision.fail(f"{why}; `vision: true` serves them, with no shared steps")
        return Mode("packed", layout=layout)
    except Unservable as why:
        turns = can_take_turns(model)
        reason = str(why) if turns else f"{why}; it serves one request at a time"
        log.warning("each request runs by itself on a stock cache: %s", reason)
        return Mode("stock", reason, takes_turns=turns)


def _example(vision: Vision, prompter: Prompter) -> Sequence:
    processor = vision.processor
    image = Image.radial_gradient("L").resize((256, 64)).convert("RGB")  # flat, so few tiles
    parts = [{"type": "image"}, {"type": "text", "text": "What is this?"}]
    try:
        if processor.chat_template:
            text = processor.apply_chat_template([{"role": "user", "content": parts}])
        else:
            text = f"{getattr(processor, 'boi_token', getattr(processor, 'image_token', ''))} A"
        prompt = prompter.with_images(text, [image])
    except Exception as error:
        raise Unservable(f"no example with an image could be made: {error}") from error
    length = len(prompt.tokens)
    return Sequence(prompt.tokens, length, length + 3, ignore_eos=True, inputs=prompt.inputs)
