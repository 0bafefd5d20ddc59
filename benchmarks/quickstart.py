"""Compares the shipped quick start with the script that one would write without omnistage."""

from functools import partial
from typing import Any

import torch
from diffusers import DiffusionPipeline
from transformers import AutoModelForCausalLM, AutoTokenizer

from omnistage import Request, SyncOrchestrator
from omnistage.cli.overrides import overridden
from omnistage.orchestrator.config.loading import read_source
from omnistage.orchestrator.config.schema import load_config
from omnistage.stage_configs.quickstart import caption
from training.sentences import SENTENCES

from .race import all_at_once, race, same_pictures

Made = list[tuple[str, Any]]


class PlainScript:
    """Calls `generate`, then the pipeline, for one request at a time, with the same prompt."""

    def __init__(self, device: str) -> None:
        stages: dict[str, Any] = load_config("quickstart").stages
        self.writer, self.painter = stages["writer"], stages["painter"]
        self.tokenizer = AutoTokenizer.from_pretrained(self.writer.model)
        self.model = AutoModelForCausalLM.from_pretrained(self.writer.model, dtype=torch.float32)
        self.model.to(device)
        self.pipe = DiffusionPipeline.from_pretrained(self.painter.model).to(device)
        self.pipe.set_progress_bar_config(disable=True)
        self.choices: dict[tuple[int, ...], str] = {}
        self.following: dict[tuple[int, ...], list[int]] = {}
        for choice in self.writer.defaults["choices"]:
            for form in (choice, f" {choice}"):
                tokens = tuple(self.tokenizer(form).input_ids)
                self.choices[tokens] = choice
                for length, token in enumerate(tokens):
                    self.following.setdefault(tokens[:length], []).append(token)

    def __call__(self, sentence: str, seed: int) -> tuple[str, Any]:
        prompt = self.tokenizer(self.writer.template.format(prompt=sentence), return_tensors="pt")

        def new(tokens: torch.Tensor) -> tuple[int, ...]:
            return tuple(tokens[prompt.input_ids.shape[1] :].tolist())

        def complete(tokens: torch.Tensor, _: Any) -> torch.Tensor:  # saves the forward for EOS
            return torch.tensor([new(tokens[0]) in self.choices], device=tokens.device)

        tokens = self.model.generate(
            **prompt.to(self.model.device),
            do_sample=False,
            max_new_tokens=16,
            prefix_allowed_tokens_fn=lambda _, tokens: self.following[new(tokens)],
            stopping_criteria=[complete],
        )
        text = caption(self.choices[new(tokens[0])])
        generator = torch.Generator("cpu").manual_seed(seed)
        return text, self.pipe(text, generator=generator, **self.painter.defaults).images[0]


def _same(expected: Made, got: Made) -> bool:
    return all(
        text == other and same_pictures([a], [b])
        for (text, a), (other, b) in zip(expected, got, strict=True)
    )


def run(repeats: int, device: str) -> None:
    def work(count: int, round: int) -> list[tuple[str, int]]:
        """Return a round's requests. Rounds alternate sentences, to miss the prefix cache."""
        numbers = range(round * count, (round + 1) * count)
        return [(SENTENCES[number % len(SENTENCES)][0], number) for number in numbers]

    def scripted(count: int, round: int) -> Made:
        return [script(sentence, seed) for sentence, seed in work(count, round)]

    def served(omni: SyncOrchestrator, count: int, round: int) -> Made:
        results = all_at_once(omni, [Request(*each) for each in work(count, round)])
        if any(
            r["writer"].usage.prompt_tokens - r["writer"].usage.cached_tokens < 3 for r in results
        ):
            raise SystemExit("a whole sentence came from the prefix cache")
        return [(result["caption"].value, result["painter"].images[0]) for result in results]

    def pipeline(*settings: str) -> SyncOrchestrator:
        same = [
            f"{s}.{o}" for s in ("writer", "painter") for o in (f"device={device}", "dtype=float32")
        ]
        return SyncOrchestrator(overridden(read_source("quickstart"), [*same, *settings]))

    script = PlainScript(device)
    with pipeline() as reusing, pipeline("writer.prefix_reuse=false") as not_reusing:
        contenders = {
            "plain script": partial(scripted, 16),
            "omnistage": partial(served, reusing, 16),
            "omnistage, prefix reuse off": partial(served, not_reusing, 16),
        }
        race("Quick start, 16 at once", dict(contenders), _same, repeats)
        contenders = {
            "plain script": partial(scripted, 1),
            "omnistage, prefix reuse off": partial(served, not_reusing, 1),
        }
        race("Quick start, one alone", dict(contenders), _same, 4 * repeats)
