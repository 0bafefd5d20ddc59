"""Decides whether a dead replica starts again, and after how long. It uses no I/O or clock."""

from dataclasses import dataclass

LONGEST_DELAY_S = 30.0
STABLE_S = 60.0  # Serving for this long clears a replica's strikes.


@dataclass
class RestartPolicy:
    """Allows `budget` restarts in a row: the first at once, and the others with doubling delays."""

    budget: int
    backoff_s: float
    strikes: int = 0  # Deaths in a row that no request is known to have caused.

    def reset_strikes(self) -> None:
        """Forget the strikes: the replica has answered a request, or a request was the cause."""
        self.strikes = 0

    def on_death(self, served_s: float, *, excused: bool) -> float | None:
        """Return the seconds until the restart, or None to give up.

        A death is `excused` if a request is its likely cause. It then costs no strike, so that bad
        requests cannot take a stage down."""
        if served_s >= STABLE_S:
            self.reset_strikes()
        if excused:
            return 0.0 if self.budget else None
        self.strikes += 1
        if self.strikes > self.budget:
            return None
        if self.strikes == 1:
            return 0.0
        longest = max(LONGEST_DELAY_S, self.backoff_s)
        return min(self.backoff_s * 2.0 ** min(self.strikes - 2, 64), longest)
