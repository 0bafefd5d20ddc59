"""The writer and the painter, as a server with whole-request batching calls them."""

from itertools import groupby
from operator import itemgetter
from typing import Any

import torch
from diffusers import DiffusionPipeline
from transformers import AutoModelForCausalLM, AutoTokenizer

from omnistage.server.response.rendering import image_file
from omnistage.transport.values.media import data_url

from ..steps import PAINTER, PAINTER_DEFAULTS
from ..text import MODEL, padded_generate

WINDOW_S = 0.01  # how long a batch waits to fill; Ray Serve's default
Job = dict[str, Any]  # prompt, tokens, steps and seed; the writer adds text


class Writer:
    """Adds `text` to each job of a batch, with one padded `generate`."""

    def __init__(self, device: str, threads: int) -> None:
        self._threads = threads
        self._tokenizer = AutoTokenizer.from_pretrained(MODEL, padding_side="left")
        self._model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).to(device)

    def __call__(self, jobs: list[Job]) -> list[Job]:
        torch.set_num_threads(self._threads)
        prompts, counts = ([job[key] for job in jobs] for key in ("prompt", "tokens"))
        rows = padded_generate(self._model, self._tokenizer, prompts, counts)
        texts = self._tokenizer.batch_decode(rows, skip_special_tokens=True)
        return [job | {"text": text} for job, text in zip(jobs, texts, strict=True)]


class Painter:
    """Paints each job's text, with one call for each step count in the batch."""

    def __init__(self, device: str, threads: int) -> None:
        self._threads = threads
        self._pipe = DiffusionPipeline.from_pretrained(PAINTER).to(device)
        self._pipe.set_progress_bar_config(disable=True)

    def __call__(self, jobs: list[Job]) -> list[dict[str, str]]:
        """Return each job's text, and its picture as a `data:` URL."""
        torch.set_num_threads(self._threads)
        steps_of, pictures = itemgetter("steps"), dict[int, bytes]()
        for steps, alike in groupby(sorted(jobs, key=steps_of), steps_of):
            group = list(alike)
            made = self._pipe(
                [job["text"] for job in group],
                num_inference_steps=steps,
                generator=[torch.Generator().manual_seed(job["seed"]) for job in group],
                **PAINTER_DEFAULTS,
            )
            pictures.update(zip(map(id, group), map(image_file, made.images), strict=True))
        return [{"text": j["text"], "png": data_url("image/png", pictures[id(j)])} for j in jobs]


class Both:
    """The writer and the painter in one worker."""

    def __init__(self, device: str, threads: int) -> None:
        self._writer, self._painter = Writer(device, threads), Painter(device, threads)

    def __call__(self, jobs: list[Job]) -> list[dict[str, str]]:
        return self._painter(self._writer(jobs))
