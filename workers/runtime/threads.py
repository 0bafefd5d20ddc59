"""Applies a stage's share of the CPU threads to each step.

A request that ends here may start the next stage. The smaller share that follows arrives only
after this stage's next step has begun, and too many threads would slow both stages for that whole
step. So a step that follows a request's end uses the smallest share that arrived after the last few
such steps. That is still all threads if the next stage was quick or did not run.
"""

import sys
from collections import deque

REMEMBERED = 3


class ThreadCount:
    """Sets torch's thread count, if torch is loaded."""

    def __init__(self) -> None:
        self.request_left = False  # A request has ended since the last step, and others remain.
        self._share = 0  # From the orchestrator's last `Threads`; 0 before the first.
        self._in_use = 0
        self._was_cautious = False  # `request_left` was true before the last step.
        self._recent_shares: deque[int] = deque(maxlen=REMEMBERED)

    def set_share(self, count: int) -> None:
        self._share = count
        self._use(count)

    def before_step(self) -> None:
        """Apply the current share, or a recent smaller one if a request has just ended."""
        if not self._share:
            return
        if self._was_cautious:
            self._recent_shares.append(self._share)
        self._was_cautious, self.request_left = self.request_left, False
        self._use(min([self._share, *self._recent_shares]) if self._was_cautious else self._share)

    def _use(self, count: int) -> None:
        if count != self._in_use and (torch := sys.modules.get("torch")):
            self._in_use = count
            torch.set_num_threads(count)
