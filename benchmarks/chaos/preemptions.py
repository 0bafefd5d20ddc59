"""A text stage's extension that counts its preemptions in a file, which outlives a kill."""

import os
from typing import Any

from omnistage import WorkerExtension


class CountPreemptions(WorkerExtension):
    """Appends a byte to the file $PREEMPTIONS for each request that loses a begun answer's KV."""

    def setup(self) -> None:
        preempt = self._engine.preempt

        def counting(job: Any) -> None:
            if job.state and len(job.state.sequence.tokens) > job.state.sequence.prompt_length:
                with open(os.environ["PREEMPTIONS"], "ab") as file:
                    file.write(b".")
            preempt(job)

        self._engine.preempt = counting
