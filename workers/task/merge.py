"""Merges several requests' calls to a model into one, if each then gets what it would alone.

This is for models that do not generate, so a call is one forward, with one row. Texts are padded to
a common length, and other inputs must have one shape.
"""

import logging
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..model.rows import join, padded_row
from ..model.tolerance import Mismatch, verified
from ..runtime.batch_keys import by_value

log = logging.getLogger(__name__)

_TEXT = {"input_ids", "attention_mask", "token_type_ids"}
_SHORT_TEXT = 64  # Texts of up to this many tokens merge. Beyond it, padding at most doubles one.
_MOST_VERDICTS = 4096
# These tasks score each picture or clip against all the labels, so their texts are not rows.
_CONTRASTIVE = {
    "zero-shot-image-classification": "logits_per_image",
    "zero-shot-audio-classification": "logits_per_audio",
}
# The length of these tasks' output depends on its content, so a check could pass by chance.
UNMERGED = ("decision", "text-to-audio")


class Call(NamedTuple):
    """A forward of the model, at which a request is parked."""

    stock: Callable[..., Any]
    arguments: dict[str, Any]


@dataclass
class ForwardMerger:
    """Computes batch keys for one model's calls, and runs merged calls.

    The first batch of each kind is also run call by call. If the results differ, that kind never
    merges again."""

    task: str
    pad_token: int
    _verdicts: dict[Hashable, bool] = field(default_factory=dict)  # Whether each kind may merge.

    def key(self, call: Call) -> Hashable:
        """Return a key that is equal for calls that can merge, or None if this one cannot."""
        rows = self._rows(call)
        if self.task in UNMERGED or not rows or any(v.shape[:1] != (1,) for v in rows.values()):
            return None
        if not self._verdicts.get(kind := self._kind(call, padded=False), True):
            return None
        shapes = {value.shape for value in rows.values()}
        is_text = _TEXT >= rows.keys() >= {"input_ids", "attention_mask"} and len(shapes) == 1
        if is_text and self._verdicts.get(self._kind(call, padded=True), True):
            return kind
        return kind, frozenset((name, value.shape) for name, value in rows.items())

    def merged(self, calls: list[Call]) -> Any:
        """Return each call's output, or raise `Mismatch` if the calls must be made one by one."""
        kind = self._kind(calls[0], padded=len({_tokens(call) for call in calls}) > 1)
        if (verdict := self._verdicts.get(kind)) is False:
            raise Mismatch("got its key before its kind was refused")
        if len(self._verdicts) >= _MOST_VERDICTS:
            self._verdicts.clear()
        try:
            return self._together(calls) if verdict else self._checked(calls, kind)
        except Mismatch as how:
            log.info("forwards of this kind will not merge: a batch %s", how)
            self._verdicts[kind] = False
            raise

    def _checked(self, calls: list[Call], kind: Hashable) -> Any:
        """Run a batch of a new kind, and compare it with the calls made one by one."""
        rows = self._rows(calls[0])
        # Equal rows cannot show a mix-up, so they earn no verdict, and one stands for all.
        alike = all(torch.equal(call.arguments[n], rows[n]) for call in calls[1:] for n in rows)

        def one_by_one() -> list[Any]:
            return [self._alone(calls[0])] * len(calls) if alike else [*map(self._alone, calls)]

        outputs = verified(partial(self._together, calls), one_by_one(), one_by_one)
        if not alike:
            self._verdicts[kind] = True
        return outputs

    def _alone(self, call: Call) -> Any:
        return self._scores(call.stock(**call.arguments))

    def _together(self, calls: list[Call]) -> list[Any]:
        """Make the calls as one batch, and return each call's own output."""
        first, lengths = calls[0], [_tokens(call) for call in calls]
        padded = [self._padded(call, max(lengths)) for call in calls]
        rows = join(padded, [(name,) for name in padded[0]])
        output = first.stock(**first.arguments | rows)
        return [padded_row(self._scores(output), i, lengths) for i in range(len(calls))]

    def _rows(self, call: Call) -> dict[str, Tensor]:
        """Return the call's per-row arguments."""
        shared = _TEXT if self.task in _CONTRASTIVE else ()
        return {
            k: v for k, v in call.arguments.items() if isinstance(v, Tensor) and k not in shared
        }

    def _padded(self, call: Call, length: int) -> dict[str, Tensor]:
        """Return the per-row arguments, padded on the right if the call's text is shorter."""
        rows, more = self._rows(call), length - _tokens(call)
        fillers = {"input_ids": self.pad_token}
        return {
            k: pad(v, (0, more), value=fillers.get(k, 0)) if more else v for k, v in rows.items()
        }

    def _kind(self, call: Call, padded: bool) -> Hashable:
        """Return everything about the call but the shapes of its rows.

        The text's rough length counts too, since some models attend in another way to long ones."""
        rows = self._rows(call)
        size = (max(_tokens(call), _SHORT_TEXT) - 1).bit_length()
        described = {k: str(rows[k].dtype) if k in rows else v for k, v in call.arguments.items()}
        return padded, size, by_value(described, _content)

    def _scores(self, output: Any) -> Any:
        """Cut a contrastive model's output down to its one field that has a row for each call."""
        name = _CONTRASTIVE.get(self.task)
        return type(output)(**{name: output[name]}) if name else output


def _tokens(call: Call) -> int:
    ids = call.arguments.get("input_ids")
    return ids.shape[-1] if isinstance(ids, Tensor) else 0


def _content(value: Any) -> Hashable:
    return by_value(value.tolist()) if isinstance(value, Tensor) else id(value)
