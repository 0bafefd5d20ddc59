"""The quick start as one would write it without omnistage, which this file does not import.

As a program, it takes the JSON of `PlainScript`'s settings, a sentence, a seed, and the file to
save the picture in."""

import json
import runpy
import sys
from typing import Any

import torch
from diffusers import DiffusionPipeline
from transformers import AutoModelForCausalLM, AutoTokenizer


class PlainScript:
    """Calls `generate`, then the pipeline, for one request at a time, with the same prompt."""

    def __init__(self, settings: dict[str, Any]) -> None:
        self.template, self.defaults = settings["template"], settings["defaults"]
        self.caption = runpy.run_path(settings["caption"])["caption"]
        self.tokenizer = AutoTokenizer.from_pretrained(settings["writer"])
        self.model = AutoModelForCausalLM.from_pretrained(settings["writer"], dtype=torch.float32)
        self.model.to(settings["device"])
        self.pipe = DiffusionPipeline.from_pretrained(settings["painter"]).to(settings["device"])
        self.pipe.set_progress_bar_config(disable=True)
        self.choices: dict[tuple[int, ...], str] = {}
        self.following: dict[tuple[int, ...], list[int]] = {}
        for choice in settings["choices"]:
            for form in (choice, f" {choice}"):
                tokens = tuple(self.tokenizer(form).input_ids)
                self.choices[tokens] = choice
                for length, token in enumerate(tokens):
                    self.following.setdefault(tokens[:length], []).append(token)

    def __call__(self, sentence: str, seed: int) -> tuple[str, Any]:
        prompt = self.tokenizer(self.template.format(prompt=sentence), return_tensors="pt")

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
        text = self.caption(self.choices[new(tokens[0])])
        generator = torch.Generator("cpu").manual_seed(seed)
        return text, self.pipe(text, generator=generator, **self.defaults).images[0]


if __name__ == "__main__":
    settings, sentence, seed, file = sys.argv[1:]
    PlainScript(json.loads(settings))(sentence, int(seed))[1].save(file)
