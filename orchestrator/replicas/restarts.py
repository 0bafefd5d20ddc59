"""Decides whether a dead replica starts again, and after how long. No I/O, no clock."""

from dataclasses import dataclass

LONGEST_DELAY_S = 30.0
STABLE_S = 60.0  # a replica that has served for this long starts with a clean record


@dataclass
class RestartPolicy:
    budget: int
    backoff_s: float
    strikes: int = 0  # deaths in a row that were the replica's own fault, as far as is known

    def clear(self) -> None:
        """It has answered a request, or a request turned out to be the cause."""
        self.strikes = 0

    def on_death(self, served_s: float, *, excused: bool) -> float | None:
        """Seconds until the restart; None for never. `excused`: a request is the likely cause, and
        bad requests must not be able to take a stage down."""
        if served_s >= STABLE_S:
            self.clear()
        if excused:
            return 0.0 if self.budget else None
        self.strikes += 1
        if self.strikes > self.budget:
            return None
        if self.strikes == 1:
            return 0.0
        longest = max(LONGEST_DELAY_S, self.backoff_s)
        return min(self.backoff_s * 2.0 ** min(self.strikes - 2, 64), longest)
