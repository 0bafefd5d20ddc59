"""Times a text stage on an idle machine, and beside a process that keeps one core busy."""

import operator
import subprocess
import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from .race import race, served_answers, text_stage
from .random_text import random_prompts
from .text import MODEL

SETTINGS: dict[str, dict[str, Any]] = {
    "OpenMP's own spin count": {"env": {"GOMP_SPINCOUNT": "300000"}},
    "omnistage": {},
    "omnistage, `threads: 1`": {"threads": 1},
}


def run(repeats: int, device: str) -> None:
    work = [(random_prompts(0, [64], 40_000)[0], 16)]
    with ExitStack() as stack:

        def contender(options: dict[str, Any]) -> Callable[[int], Any]:
            stage = text_stage(MODEL, device, "float32", defaults={"ignore_eos": True}, **options)
            omni = stack.enter_context(stage)
            return lambda _: served_answers(omni, work)

        contenders = {name: contender(options) for name, options in SETTINGS.items()}
        race("16 tokens, on an idle machine", contenders, operator.eq, 3 * repeats)
        rival = stack.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"]))
        stack.callback(rival.kill)
        race("16 tokens, beside a busy process", contenders, operator.eq, repeats)
