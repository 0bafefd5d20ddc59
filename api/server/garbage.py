"""Keeps the memory of `omnistage serve` level, by collecting garbage on a timer.

Python starts a collection after a number of allocations, whatever their size. A connection or a
conversation that has ended is a reference cycle of a few objects that may hold megabytes.
"""

import asyncio
import gc
import time
from typing import NoReturn

from ..stages.heap import free_unused_memory

_PERIOD_S = 1
_MOST_SHARE = 0.005  # Of the loop's time. A server that holds many requests collects less often.
_IDLE_CPU_S = 0.02  # A process that has worked less since its last collection has little to free.


async def collect_garbage() -> NoReturn:
    """Collect until cancelled. Start this once the stages have loaded."""
    gc.freeze()  # What exists now stays for good, so no collection needs to go through it.
    gc.set_threshold(20_000)  # With many streams, the default takes a third of the loop's time.
    collected_at = time.process_time()
    while True:
        await asyncio.sleep(_PERIOD_S)
        if time.process_time() - collected_at > _IDLE_CPU_S:
            began = time.thread_time()
            free_unused_memory()
            collected_at = time.process_time()
            await asyncio.sleep((time.thread_time() - began) / _MOST_SHARE - _PERIOD_S)
