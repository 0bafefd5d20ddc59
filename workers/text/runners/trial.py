"""Runs a few different requests through a runner, and compares the outcome with the stock model's.

In 16 bits, a small fault in attention moves the logits little more than rounding does. So a trial
also compares what each attention module returns, where such a fault has its full size.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from ...model.merged.merger import MergedCall
from ...model.tolerance import agrees
from ...nested import leaves
from ..sequence import Sequence, decoder_sequence
from .runner import Runner

Key = tuple[Module, int]  # A module, and which of its calls in one forward.
# What the modules return in the decodes, and last the model's logits in all steps. Each list has a
# flat tensor for every request and step.
Outcome = dict[Key, list[Tensor]]


class Unservable(Exception):
    """A runner cannot serve the model. The message is the reason that `health()` shows."""


class Trial:
    """A fixed schedule of steps, with fixed answers, so that all runs see the same tokens.

    The first example starts a step before the others. At the end, all decode `decodes` tokens."""

    def __init__(self, model: Any, examples: list[Sequence], decodes: int = 4) -> None:
        self._model, self._examples, self._decodes = model, examples, decodes
        everyone = list(range(len(examples)))
        self._steps = [[0]] * (len(examples) > 1) + [everyone] * (1 + decodes)
        counts = [sum(index in step for step in self._steps) for index in everyone]
        self._answers = [[5 + 3 * index + n for n in range(c)] for index, c in enumerate(counts)]
        self.watched = attention_modules(model)

    def run(self, runner: Runner, alone: bool = False) -> Outcome:
        """Take the steps. With `alone`, each request finishes before the next one starts."""
        steps = sorted([index] for step in self._steps for index in step) if alone else self._steps
        sequences = [
            replace(example, tokens=list(example.tokens), size=len(example.tokens) + len(answer))
            for example, answer in zip(self._examples, self._answers, strict=True)
        ]
        seen: dict[Sequence, list[dict[Key, Tensor]]] = {sequence: [] for sequence in sequences}
        try:
            for step in steps:
                stepping = [sequences[index] for index in step]
                for index, outputs in zip(step, self._step(runner, stepping), strict=True):
                    own = seen[sequences[index]]
                    sequences[index].tokens.append(self._answers[index][len(own)])
                    own.append(outputs)
        finally:
            for sequence in sequences:
                runner.release(sequence)
        outcome, last = defaultdict(list), (self._model, 0)
        logits = [outputs.pop(last) for own in seen.values() for outputs in own]
        for outputs in (outputs for own in seen.values() for outputs in own[-self._decodes :]):
            for key, output in outputs.items():
                outcome[key].append(output)
        return {**outcome, last: logits}

    def uncached(self, **arguments: Callable[[], Any]) -> Outcome:
        """Compute the outcome in one stock forward for each request. `arguments` make its own."""
        outcome: Outcome = defaultdict(list)
        logits: list[Tensor] = []
        for example, answer in zip(self._examples, self._answers, strict=True):
            ids = torch.tensor([example.tokens + answer[:-1]], device=self._model.device)
            given = {name: make() for name, make in arguments.items()}
            if example.shift:
                given["position_ids"] = ids.new_tensor([example.positions(0, ids.shape[1])])
            with _outputs_of(self.watched) as outputs:
                output = self._model(input_ids=ids, attention_mask=torch.ones_like(ids), **given)
            logits += output.logits[0, -len(answer) :].unbind()
            for key, rows in _keyed((module, rows) for module, _, rows in outputs).items():
                outcome[key] += rows.reshape(ids.shape[1], -1)[-self._decodes :].unbind()
        return {**outcome, (self._model, 0): logits}

    def judge(self, reference: Callable[[], Outcome]) -> Callable[[Outcome], Module | None]:
        """Return a function that finds the first module in which an outcome is wrong.

        An outcome is right if it equals the reference's within rounding noise."""
        expected, noisy = reference(), cache(reference)
        has_experts = any("expert" in name for name, _ in self._model.named_parameters())
        excuses = has_experts and self._model.dtype.itemsize < 4

        def repeated(key: Key) -> Tensor:
            return torch.cat(noisy()[key])

        def first_fault(outcome: Outcome) -> Module | None:
            for key, rows in expected.items():
                got = outcome.get(key, [])
                if [row.shape for row in got] != [row.shape for row in rows]:
                    return key[0]
                got = _without_the_worst(got, rows) if excuses else got
                if not agrees(torch.cat(got), torch.cat(rows), partial(repeated, key)):
                    return key[0]
            return None

        return first_fault

    def _step(self, runner: Runner, sequences: list[Sequence]) -> list[dict[Key, Tensor]]:
        """Step until the sequences have their logits, and return each one's outputs."""
        rows: list[Any] = [None]
        while any(row is None for row in rows):
            with _outputs_of(self.watched) as outputs:
                rows = runner.forward(sequences)
        own = defaultdict(list)
        for module, calls, output in outputs:
            owners = [call.sequence for call in calls] or sequences
            for owner, part in zip(owners, output.tensor_split(len(owners)), strict=True):
                own[owner].append((module, part))
        return [
            _keyed([*own[sequence], (self._model, logits.clone())])
            for sequence, logits in zip(sequences, rows, strict=True)
        ]


def examples(model: Any, max_length: int = 0) -> list[Sequence]:
    """Return random prompts. They are short, so that a fault in any one token shows.

    The second jumps to the last positions below `max_length`, where RoPE may change, and where it
    may then change for the other requests of a batch too."""
    count, generator = len(model.get_input_embeddings().weight), torch.Generator().manual_seed(0)
    prompts = (torch.randint(count, [length], generator=generator) for length in (4, 7, 2))
    made = [Sequence(prompt.tolist()) for prompt in prompts]
    if model.config.is_encoder_decoder:
        return [decoder_sequence(model, prompt) for prompt in made]
    made[1].shift, made[1].shifted_from = max(0, max_length - 16), 3
    return made


def attention_modules(model: Any) -> list[Module]:
    modules = model.get_decoder().modules()
    return [module for module in modules if type(module).__name__.endswith("Attention")]


@contextmanager
def _outputs_of(modules: list[Module]) -> Iterator[list[tuple[Module, Any, Tensor]]]:
    """Collect each forward's module, the merged calls that it served, and its flat output."""
    outputs: list[tuple[Module, Any, Tensor]] = []

    def note(module: Module, args: Any, output: Any) -> None:
        call = MergedCall.current()
        calls = [] if call is None else call.members or [call]
        outputs.extend((module, calls, t.flatten().clone()) for t in leaves(output, Tensor)[:1])

    with ExitStack() as hooks:
        for module in dict.fromkeys(modules):
            hooks.enter_context(module.register_forward_hook(note))
        yield outputs


def _keyed(outputs: Iterable[tuple[Module, Tensor]]) -> dict[Key, Tensor]:
    counts, keyed = Counter[Module](), {}
    for module, output in outputs:
        keyed[module, counts[module]] = output
        counts[module] += 1
    return keyed


def _without_the_worst(got: list[Tensor], expected: list[Tensor]) -> list[Tensor]:
    """Excuse the worst third of the tokens, since rounding may route one to another expert."""
    errors = [float((a - b).float().norm()) for a, b in zip(got, expected, strict=True)]
    worst = sorted(range(len(got)), key=errors.__getitem__, reverse=True)[: len(got) // 3]
    return [expected[at] if at in worst else row for at, row in enumerate(got)]
