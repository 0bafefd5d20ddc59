"""Runs a few different requests through a runner, and compares the outcome with the stock model's.

In 16 bits, a small fault in attention moves the logits little more than rounding does. So a trial
also compares what each attention module returns, where such a fault has its full size.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ...model.tolerance import agrees
from ...nested import leaves
from ..sequence import Sequence
from .runner import Runner

DECODES = 4  # A trial ends with this many steps in which every request decodes.
Steps = list[list[int]]  # The indices of the requests in each step.
# The logits of all steps, then each attention module's outputs in the decodes. A row is a token.
Outcome = list[Tensor]


class Trial:
    """A fixed schedule of steps, with fixed answers, so that all runs see the same tokens.

    `openings` are the first steps, in which the `examples` read their prompts."""

    def __init__(self, model: Any, examples: list[Sequence], openings: Steps) -> None:
        self._model = model
        self._examples = examples
        self._steps = openings + [list(range(len(examples)))] * DECODES
        counts = [sum(index in step for step in self._steps) for index in range(len(examples))]
        self._answers = [[5 + 3 * index + n for n in range(c)] for index, c in enumerate(counts)]

    def uncached(self) -> Outcome:
        """Compute the outcome in one stock forward. Right padding cannot affect a causal model."""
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
        """Return whether `got` equals the reference's outcome, within rounding noise."""
        expected = reference()
        if [each.shape for each in got] != [each.shape for each in expected]:
            return False
        has_experts = any("expert" in name for name, _ in self._model.named_parameters())
        if has_experts and self._model.dtype.itemsize < 4:
            got = [*map(_without_the_worst, got, expected)]
        return agrees(got, expected, reference)

    def run(self, runner: Runner, alone: bool = False) -> Outcome:
        """Take the steps. With `alone`, each request finishes before the next one starts."""
        steps = sorted([index] for step in self._steps for index in step) if alone else self._steps
        sequences = [
            replace(example, tokens=list(example.tokens), size=len(example.tokens) + len(answer))
            for example, answer in zip(self._examples, self._answers, strict=True)
        ]
        seen: list[list[list[Tensor]]] = [[] for _ in sequences]  # By request, then by step.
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
    """Collect what the decoder's attention modules return."""
    outputs: list[Tensor] = []

    def note(module: Any, args: Any, output: Any) -> None:
        outputs.extend(each.flatten(0, -2).clone() for each in leaves(output, Tensor)[:1])

    with ExitStack() as hooks:
        for module in model.get_decoder().modules():
            if type(module).__name__.endswith("Attention"):
                hooks.enter_context(module.register_forward_hook(note))
        yield outputs


def _without_the_worst(got: Tensor, expected: Tensor) -> Tensor:
    """Excuse the worst third of the tokens, since rounding may route one to another expert."""
    worst = (got - expected).float().norm(dim=-1).topk(len(got) // 3).indices
    return got.index_copy(0, worst, expected[worst])
