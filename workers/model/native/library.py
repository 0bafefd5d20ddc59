"""Compiles `kernels.c` for this CPU, and calls it."""

import ctypes
import logging
import os
import platform
import shlex
import struct
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import ContextVar
from enum import IntEnum
from functools import cache
from hashlib import sha256
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..cache_folder import cache_folder

log = logging.getLogger(__name__)

_SOURCE = Path(__file__).with_name("kernels.c")
_FLAGS = "-O2 -fopenmp -shared -fPIC -fno-math-errno -fno-trapping-math -fno-strict-aliasing"
_TARGETS = {"AVX2": "-mavx2 -mfma -mf16c", "AVX512": "-mavx512f -mavx512bw -mavx512vl -mfma -mf16c"}
_WORDS = 24

Kernel = IntEnum("Kernel", "LINEAR ATTENTION FULL_ATTENTION MEAN COPY ADD MUL RSQRT SILU", start=0)
# A kernel, then its struct's fields. The first is the output, and a tensor stands for its address.
Instruction = Sequence[Tensor | float | None]
# While a step is recorded for replay, this gets each instruction that is launched.
RECORDER: ContextVar[Callable[[Instruction], None] | None] = ContextVar("recorder", default=None)


@cache
def start_loading() -> Future[Any]:
    """Load the library on another thread, so that a first compile overlaps loading a model."""
    return ThreadPoolExecutor(1).submit(_load)


def library() -> Any:
    """Return the loaded library, or None if this machine cannot build or run it."""
    return start_loading().result()


def launch(*instruction: Tensor | float | None) -> None:
    """Run one instruction."""
    if record := RECORDER.get():
        record(instruction)
    run(encode(instruction), 0)


def encode(instruction: Instruction) -> bytes:
    words = [each.data_ptr() if isinstance(each, Tensor) else each or 0 for each in instruction]
    layout = "".join(["d" if type(each) is float else "q" for each in instruction])
    return struct.pack(layout, *words).ljust(8 * _WORDS, b"\0")


def run(code: bytes, live_rows: int) -> None:
    """Run encoded instructions. The caller keeps their tensors alive."""
    if library().run(code, len(code) // (8 * _WORDS), live_rows, torch.get_num_threads()):
        raise MemoryError("a native kernel found no memory for its scratch space")


def _load() -> Any:
    target = _TARGETS.get(torch.backends.cpu.get_cpu_capability())
    if target is None:
        return None
    if "avx512" in target and torch.cpu.get_capabilities().get("avx512_vnni"):
        target += " -mavx512vnni"
    command = shlex.split(f"{os.environ.get('CC', 'cc')} {_FLAGS} {target}")
    sources = b"".join(map(Path.read_bytes, sorted(_SOURCE.parent.glob("*.c"))))
    identity = sha256(sources + repr((command, platform.libc_ver())).encode())
    try:
        folder = cache_folder()
        if not (path := folder / f"kernels-{identity.hexdigest()[:16]}.so").exists():
            folder.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=folder) as scratch:  # Stages may start together.
                command += [str(_SOURCE), "-lm", "-o", built := f"{scratch}/{path.name}"]
                subprocess.run(command, check=True, capture_output=True, text=True, timeout=120)
                os.replace(built, path)
        loaded = ctypes.CDLL(str(path))
    except (OSError, RuntimeError, subprocess.SubprocessError) as error:
        why = getattr(error, "stderr", None) or error
        log.warning("using torch's slower CPU kernels, because ours did not compile: %s", why)
        return None
    loaded.run.argtypes = ctypes.c_char_p, ctypes.c_int64, ctypes.c_int64, ctypes.c_int
    return loaded
