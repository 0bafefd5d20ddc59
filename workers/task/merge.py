"""Makes several requests' calls to a model as one, where each then gets what it would alone."""

import logging
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..model.tolerance import agrees
from ..runtime.device.memory import is_out_of_memory
from ..runtime.engine import by_value
from .run import Call

log = logging.getLogger(__name__)

_TEXT = {"input_ids", "attention_mask", "token_type_ids"}
_SHORT_TEXT = 64  # tokens. Beyond it, padding at most doubles a text
_MOST_VERDICTS = 4096
# These compare each picture or clip with all the labels, which are therefore not rows.
_CONTRASTIVE = {
    "zero-shot-image-classification": "logits_per_image",
    "zero-shot-audio-classification": "logits_per_audio",
}
# The length of what these make depends on its content, so a trial could pass by chance.
UNMERGED = ("any-to-any", "decision", "image-text-to-text", "text-generation", "text-to-audio")


class Unshared(Exception):
    """These calls must be made one by one."""


class Merger:
    """The first batch of each kind is also run one by one. If the two differ, none merges again."""

    def __init__(self, task: str, pad_token: int, generators: list[Any]) -> None:
        self._task = task
        self._scores = _CONTRASTIVE.get(task)
        self._pad_token = pad_token
        self._generators = generators
        self._verdicts: dict[Hashable, bool] = {}

    def key(self, call: Call) -> Hashable:
        """Calls with equal keys can merge. None if this one cannot."""
        transcribes = self._task == "automatic-speech-recognition"
        if self._task in UNMERGED or (call.part == "generate" and not transcribes):
            return None
        if not (rows := self._rows(call)) or any(v.shape[:1] != (1,) for v in rows.values()):
            return None
        beams = call.arguments.get("num_beams")
        if beams not in (None, 1) and all(value.is_cpu for value in rows.values()):
            return None  # it copies all rows' caches at each token, which costs more than it saves
        if not self._verdicts.get(kind := self._kind(call, padded=False), True):
            return None
        shapes = {value.shape for value in rows.values()}
        is_text = _TEXT >= rows.keys() >= {"input_ids", "attention_mask"} and len(shapes) == 1
        if is_text and self._verdicts.get(self._kind(call, padded=True), True):
            return kind
        return kind, frozenset((name, value.shape) for name, value in rows.items())

    def merged(self, calls: list[Call]) -> list[Any]:
        """Each call's output."""
        kind = self._kind(calls[0], padded=len({_tokens(call) for call in calls}) > 1)
        if (verdict := self._verdicts.get(kind)) is False:
            raise Unshared  # they got their keys before that was known
        # Equal rows cannot show a mix-up, so they earn no verdict, and one stands for all.
        alike = not verdict and self._are_alike(calls)
        tried = [] if verdict else calls[:1] if alike else calls
        alone = [call.stock(**call.arguments) for call in tried]
        if len(self._verdicts) >= _MOST_VERDICTS:
            self._verdicts.clear()
        try:
            outputs = self._together(calls)
            if tried:
                self._compare(outputs, alone, tried)
        except Exception as error:
            if is_out_of_memory(error) or (verdict and not isinstance(error, Unshared)):
                raise
            log.info("calls of this kind to %s will not merge: %s", calls[0].part, error)
            self._verdicts[kind] = False
            raise Unshared from None
        if not alike:
            self._verdicts[kind] = True
        return outputs

    def _rows(self, call: Call) -> dict[str, Tensor]:
        shared = _TEXT if self._scores else ()
        return {
            name: value
            for name, value in call.arguments.items()
            if isinstance(value, Tensor) and name not in shared and name != "prompt_ids"
        }

    def _kind(self, call: Call, padded: bool) -> Hashable:
        """All but the shapes of its rows. Some models attend in another way to a long text."""
        rows = self._rows(call)
        size = (max(_tokens(call), _SHORT_TEXT) - 1).bit_length()
        described = {k: str(rows[k].dtype) if k in rows else v for k, v in call.arguments.items()}
        return call.part, padded, size, by_value(described, _content)

    def _together(self, calls: list[Call]) -> list[Any]:
        first, lengths = calls[0], [_tokens(call) for call in calls]
        longest, arguments = max(lengths), dict(first.arguments)
        for name in self._rows(first):
            filler = self._pad_token if name == "input_ids" else 0
            rows = zip((call.arguments[name] for call in calls), lengths, strict=True)
            arguments[name] = torch.cat(
                [
                    pad(row, (0, longest - n), value=filler) if n < longest else row
                    for row, n in rows
                ]
            )
        before = [generator.get_state() for generator in self._generators]
        output = first.stock(**arguments)
        if first.part == "generate":
            # A trial cannot show this: a likely token is drawn again, and whisper samples at times.
            if not all(map(torch.equal, before, (g.get_state() for g in self._generators))):
                raise Unshared("it samples")
            if not isinstance(output, Tensor) or len(output) != len(calls):
                raise Unshared("it returns more than one sequence for each request")
            return [self._unpadded(row) for row in output.split(1)]
        output = self._read(output)
        return [_row(output, index, len(calls), n, longest) for index, n in enumerate(lengths)]

    def _read(self, output: Any) -> Any:
        return type(output)(**{self._scores: output[self._scores]}) if self._scores else output

    def _unpadded(self, tokens: Tensor) -> Tensor:
        return tokens[:, : max(1, int((tokens[0] != self._pad_token).cumsum(0).argmax()) + 1)]

    def _compare(self, outputs: list[Any], alone: list[Any], calls: list[Call]) -> None:
        def repeat() -> list[Any]:
            return [self._read(call.stock(**call.arguments)) for call in calls]

        if calls[0].part == "generate":
            same = all(map(torch.equal, outputs, map(self._unpadded, alone)))
        else:
            same = agrees(outputs[: len(calls)], [*map(self._read, alone)], repeat)
        if not same:
            raise Unshared("a request's result changes in a batch")

    def _are_alike(self, calls: list[Call]) -> bool:
        first = self._rows(calls[0])
        return all(torch.equal(c.arguments[n], first[n]) for c in calls[1:] for n in first)


def _tokens(call: Call) -> int:
    ids = call.arguments.get("input_ids")
    return ids.shape[-1] if isinstance(ids, Tensor) else 0


def _content(value: Any) -> Hashable:
    return by_value(value.tolist()) if isinstance(value, Tensor) else id(value)


def _row(value: Any, index: int, rows: int, length: int, longest: int) -> Any:
    """One request's part of an output, without its padding. A cache is nobody's."""
    if isinstance(value, Tensor):
        if value.shape[:1] != (rows,):
            return value
        by_token = length < longest and value.ndim > 2 and value.shape[1] == longest
        return value[index : index + 1, :length] if by_token else value[index : index + 1]
    if isinstance(value, dict):
        return type(value)(**{k: _row(v, index, rows, length, longest) for k, v in value.items()})
    if isinstance(value, list | tuple):
        return type(value)(_row(part, index, rows, length, longest) for part in value)
    return None
