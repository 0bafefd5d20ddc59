"""How many CPU threads a stage's next step takes.

A request that ends here may start the next stage, and the smaller share that follows from that
arrives only once this stage's next step has begun. Threads that wait for a core would slow both
for the whole step. So that step takes no more than was left after the last few of its kind, which
is everything if the next stage was quick or did not run.
"""

import sys
from collections import deque

REMEMBERED = 3


class ThreadCount:
    def __init__(self) -> None:
        self.share = 0  # as the orchestrator last said, if it has
        self.handed_on = False  # a request has left since the last step, and others remain
        self._in_use = 0
        self._after_hand_on = False  # so it was for the last step
        self._left: deque[int] = deque(maxlen=REMEMBERED)

    def set_share(self, count: int) -> None:
        self.share = count
        self._use(count)

    def before_step(self) -> None:
        if self._after_hand_on:
            self._left.append(self.share)
        self._after_hand_on, self.handed_on = self.handed_on, False
        self._use(min([self.share, *self._left]) if self._after_hand_on else self.share)

    def _use(self, count: int) -> None:
        if count != self._in_use and (torch := sys.modules.get("torch")):
            self._in_use = count
            torch.set_num_threads(count)
