"""The writer and the painter as a server with whole-request batching calls them."""

from itertools import groupby
from operator import itemgetter
from typing import Any

import torch
from diffusers import DiffusionPipeline
from transformers import AutoModelForCausalLM, AutoTokenizer

from omnistage.server.response.rendering import data_url, image_file

from ..steps import PAINTER, PAINTER_DEFAULTS
from ..text import MODEL, padded_generate

WINDOW_S = 0.01  # that a batch waits to fill: Ray Serve's default
Order = dict[str, Any]  # prompt, tokens, steps and seed; once it is written, text


class Writer:
    def __init__(self, device: str, threads: int) -> None:
        self._threads = threads
        self._tokenizer = AutoTokenizer.from_pretrained(MODEL, padding_side="left")
        self._model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).to(device)

    def __call__(self, orders: list[Order]) -> list[Order]:
        torch.set_num_threads(self._threads)
        prompts, counts = ([order[key] for order in orders] for key in ("prompt", "tokens"))
        rows = padded_generate(self._model, self._tokenizer, prompts, counts)
        texts = self._tokenizer.batch_decode(rows, skip_special_tokens=True)
        return [order | {"text": text} for order, text in zip(orders, texts, strict=True)]


class Painter:
    def __init__(self, device: str, threads: int) -> None:
        self._threads = threads
        self._pipe = DiffusionPipeline.from_pretrained(PAINTER).to(device)
        self._pipe.set_progress_bar_config(disable=True)

    def __call__(self, orders: list[Order]) -> list[dict[str, str]]:
        """One call for each step count among them."""
        torch.set_num_threads(self._threads)
        steps_of, pictures = itemgetter("steps"), dict[int, bytes]()
        for steps, alike in groupby(sorted(orders, key=steps_of), steps_of):
            group = list(alike)
            made = self._pipe(
                [order["text"] for order in group],
                num_inference_steps=steps,
                generator=[torch.Generator().manual_seed(order["seed"]) for order in group],
                **PAINTER_DEFAULTS,
            )
            pictures.update(zip(map(id, group), map(image_file, made.images), strict=True))
        return [{"text": o["text"], "png": data_url("image/png", pictures[id(o)])} for o in orders]


class Both:
    def __init__(self, device: str, threads: int) -> None:
        self._writer, self._painter = Writer(device, threads), Painter(device, threads)

    def __call__(self, orders: list[Order]) -> list[dict[str, str]]:
        return self._painter(self._writer(orders))
