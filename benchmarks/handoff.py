"""A 64 MiB array from one stage to the next, against one copy of it in a single process."""

import numpy as np
from numpy.typing import NDArray

from omnistage import SyncOrchestrator

from .race import race

TIMES = 20
_ARRAY = np.arange(2**23, dtype=np.int64)


def give() -> NDArray[np.int64]:
    return _ARRAY


def touch(array: NDArray[np.int64]) -> int:
    """Reads from every page, so that none is left to be mapped later."""
    return int(array[::512].sum())


def run(repeats: int, device: str) -> None:
    inputs = {"array": "give.value"}
    stages = {
        "give": {"type": "function", "call": f"{__name__}:give"},
        "touch": {
            "type": "function",
            "call": f"{__name__}:touch",
            "inputs": inputs,
        },
    }
    target = np.empty_like(_ARRAY)

    def copied() -> int:
        target[:] = give()
        return touch(target)

    with SyncOrchestrator({"stages": stages, "outputs": ["touch"]}) as omni:
        race(
            f"64 MiB from stage to stage, {TIMES} times",
            {
                "one memcpy": lambda _: [copied() for _ in range(TIMES)],
                "omnistage": lambda _: [omni.generate({})["touch"].value for _ in range(TIMES)],
            },
            lambda a, b: bool(a == b),
            repeats,
        )
