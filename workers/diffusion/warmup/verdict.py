"""Says in which mode a stage runs, and what keeps its requests from sharing steps."""

import math
from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple, Self

from ....transport.errors import listed
from ..merge import Call, SharedModel

Mode = Literal["merged", "interleaved", "exclusive"]
_NOTHING_MERGED = "no two forwards could merge"


class Verdict(NamedTuple):
    """The outcome of a warm-up. `health()` shows its mode and its reason."""

    mode: Mode
    reason: str
    rows: float = math.inf  # The most rows in one step.
    # One call to each denoiser whose forwards merged. If they did so only for equal prompts and
    # pictures, the mode is `interleaved`, and yet such requests share forwards.
    calls: tuple[Call, ...] = ()
    final: bool = True  # False if an error stood in the way, so that a later trial may succeed.

    @classmethod
    def of(cls, calls: tuple[Call, ...], apart: set[str], *, varied: bool) -> Self:
        """Describe a trial whose runs gave their solo results.

        `apart` has what kept forwards apart, and `varied` whether those in `calls` merged although
        their requests had different inputs."""
        needs = f"requests share a forward only if they have {listed(sorted(apart))}"
        if not calls:
            return cls("interleaved", needs if apart else _NOTHING_MERGED)
        if apart and not varied and any(each.startswith("equal") for each in apart):
            return cls("interleaved", needs, calls=calls)
        reason = "merged runs equal solo runs"
        return cls("merged", f"{reason}; {needs}" if apart else reason, calls=calls)

    def amended(self, denoisers: Iterable[SharedModel]) -> Self:
        """Add what the checks of merged forwards have found, at the warm-up and since then."""
        mode, reasons, final = self.mode, [self.reason], self.final
        for model in denoisers:
            for name in sorted(model.layout.tied):
                if f"equal `{name}`" not in self.reason:
                    reasons.append(f"the {model.name} merges only calls with equal `{name}`")
            for how in dict.fromkeys(model.refused.values()):
                reasons.append(f"a merged forward of the {model.name} {how}")
                final &= bool(self.calls) or not how.startswith("raises")
        refused = all(call.kind in call.model.refused for call in self.calls)
        if refused and reasons[1:] and (self.calls or self.reason == _NOTHING_MERGED):
            mode, reasons = "interleaved", reasons[1:]
        return self._replace(mode=mode, reason="; ".join(reasons), final=final)


def unequal(one: Call, other: Call) -> Iterator[str]:
    """Yield what two calls to one model would need, to have the same batch key."""
    for name in one.keys.keys() | other.keys.keys():
        keys = one.keys.get(name), other.keys.get(name)
        if keys[0] != keys[1]:
            per_row = all(isinstance(key, tuple) and key[:1] == ("rows",) for key in keys)
            yield f"`{name}` of one shape" if per_row else f"equal `{name}`"
