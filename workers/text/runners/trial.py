"""Runs a few unlike requests through a runner, and compares the outcome with the stock model's.

In 16 bits, a small fault in attention moves the logits little more than rounding does. So a trial
also compares what each attention module returns, where such a fault has its full size.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ...model.engine import tensors_of
from ...model.tolerance import agrees
from ..sequence import Runner, Sequence

DECODES = 4  # the last steps of a trial, in which every request reads one token
Steps = list[list[int]]  # the requests that take each step, by their index
# The logits of all steps, then each attention's outputs in the last ones. A row is a token.
Outcome = list[Tensor]


class Trial:
    def __init__(self, model: Any, examples: list[Sequence], openings: Steps) -> None:
        """`openings` are the first steps, in which the `examples` read their prompts."""
        self._model = model
        self._examples = examples
        self._steps = openings + [list(range(len(examples)))] * DECODES
        counts = [sum(index in step for step in self._steps) for index in range(len(examples))]
        self._answers = [[5 + 3 * index + n for n in range(c)] for index, c in enumerate(counts)]

    def together(self, runner: Runner) -> Outcome:
        return self._run(runner, self._steps)

    def alone(self, runner: Runner) -> Outcome:
        return self._run(runner, sorted([index] for step in self._steps for index in step))

    def uncached(self) -> Outcome:
        """From one stock forward of a causal model, which padding on the right cannot reach."""
        pairs = zip(self._examples, self._answers, strict=True)
        texts = [example.tokens + answer[:-1] for example, answer in pairs]
        width = max(map(len, texts))
        ids = torch.tensor([text + text[-1:] * (width - len(text)) for text in texts])
        with _attention_outputs(self._model) as outputs:
            logits = self._model(input_ids=ids.to(self._model.device), use_cache=False).logits

        def last(tensor: Tensor, counts: list[int]) -> Tensor:
            rows = zip(tensor.reshape(*ids.shape, -1), texts, counts, strict=True)
            return torch.cat([row[: len(text)][-count:] for row, text, count in rows])

        attended = [last(output, [DECODES] * len(texts)) for output in outputs]
        return [last(logits, [*map(len, self._answers)]).float().cpu(), *attended]

    def passes(self, got: Outcome, reference: Callable[[], Outcome]) -> bool:
        expected = reference()
        if [each.shape for each in got] != [each.shape for each in expected]:
            return False
        if self._model.dtype.itemsize < 4 and _has_experts(self._model):
            got = [*map(_without_the_worst, got, expected)]
        return agrees(got, expected, reference)

    def _run(self, runner: Runner, steps: Steps) -> Outcome:
        sequences = [
            replace(example, tokens=list(example.tokens), size=len(example.tokens) + len(answer))
            for example, answer in zip(self._examples, self._answers, strict=True)
        ]
        seen: list[list[list[Tensor]]] = [[] for _ in sequences]  # of each request and step
        for step in steps:
            with _attention_outputs(self._model) as outputs:
                rows = runner.forward([sequences[index] for index in step])
            for at, (index, logits) in enumerate(zip(step, rows, strict=True)):
                assert logits is not None
                sequences[index].tokens.append(self._answers[index][len(seen[index])])
                seen[index].append([logits, *(output[at - len(step)] for output in outputs)])
        for sequence in sequences:
            runner.release(sequence)
        decodes = (each[1:] for own in seen for each in own[-DECODES:])
        attended = map(torch.stack, zip(*decodes, strict=True))
        return [torch.stack([each[0] for own in seen for each in own]), *attended]


@contextmanager
def _attention_outputs(model: Any) -> Iterator[list[Tensor]]:
    outputs: list[Tensor] = []

    def note(module: Any, args: Any, output: Any) -> None:
        outputs.extend(each.flatten(0, -2).clone() for each in tensors_of(output)[:1])

    with ExitStack() as hooks:
        for module in model.get_decoder().modules():
            if type(module).__name__.endswith("Attention"):
                hooks.enter_context(module.register_forward_hook(note))
        yield outputs


def _has_experts(model: Any) -> bool:
    return any("expert" in name for name, _ in model.named_parameters())


def _without_the_worst(got: Tensor, expected: Tensor) -> Tensor:
    """Rounding may send a token to another expert, so a third of the tokens are let off."""
    worst = (got - expected).float().norm(dim=-1).topk(len(got) // 3).indices
    return got.index_copy(0, worst, expected[worst])
