"""The function stages that tests run."""

import asyncio
import ctypes
import gc
import os
import signal
import sys
import time
import weakref
from pathlib import Path

from omnistage import InvalidRequest, Preview, Progress, TextDelta


def echo(prompt):
    return prompt


def keywords(**arguments):
    return arguments


def shout(text, mark="!"):
    if text == "raise":
        raise KeyError("on purpose")
    return text.upper() + mark


def join(left, right):
    return f"{left}|{right}"


def wait_for(path):
    while not os.path.exists(path):
        time.sleep(0.005)


def meet(mine, theirs):
    """Returns only if another call is under way at the same time."""
    Path(mine).touch()
    wait_for(theirs)
    return os.getpid()


def act(prompt, marker=None):
    match prompt:
        case "exit":
            sys.exit(139)
        case "_exit":
            print("my last words", file=sys.stderr)
            os._exit(3)
        case "segfault":
            ctypes.string_at(0)
        case "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        case "interrupt":
            raise KeyboardInterrupt
        case "hang":  # in native code, holding the GIL
            if marker:
                Path(marker).touch()
            ctypes.PyDLL(None).sleep(1000)
        case "nap":
            time.sleep(0.4)
        case "print":
            os.write(1, b"\xff noise\n" * 200_000)
        case "raise":
            raise ZeroDivisionError("on purpose")
        case "refuse":
            raise InvalidRequest("not this one")
        case "unsendable":
            return {"rows": [1, object()]}
        case "environment":
            return os.environ["FLAVOUR"]
    return prompt


def picture(prompt, log=None, gate=None):
    from PIL import Image

    if log:
        note(log, prompt)
    if prompt == "gated":
        wait_for(gate)
    if prompt == "flaky" and not os.path.exists(gate):
        raise OSError("not yet")
    act(prompt)
    return Image.new("RGB", (4, 0 if prompt == "flat" else 4), (len(prompt) % 256, 0, 0))


def count(n):
    yield from range(n)


def forever(closed=None):
    try:
        while True:
            yield "tick"
            time.sleep(0.002)
    finally:
        if closed:
            Path(closed).touch()


def narrate():
    from PIL import Image

    yield Progress(1, 2)
    yield Preview([Image.new("L", (2, 2))])
    yield TextDelta("a")
    return "end"


def die_once(marker, vary=False):
    first = not os.path.exists(marker)
    for letter in "xbcd" if vary and not first else "abcd":
        if letter == "c" and first:
            wait_for(marker)
            os._exit(1)
        yield TextDelta(letter)


async def count_async(n):
    for number in range(n):
        await asyncio.sleep(0)
        yield number


class Barrier:
    def __init__(self, parties):
        self.barrier = asyncio.Barrier(parties)
        self.cancelled = asyncio.Event()

    async def __call__(self, prompt):
        try:
            await self.barrier.wait()
        except asyncio.CancelledError:
            self.cancelled.set()
            raise
        return prompt

    async def waiting(self):
        return self.barrier.n_waiting

    async def was_cancelled(self):
        return await self.cancelled.wait()


def count_slowly(number):
    time.sleep(0.01)
    return [len(number)] * len(number)


def double_all(number, factor=2, lose_one=False):
    if 13 in number:
        raise ValueError("unlucky")
    return [(n * factor, len(number)) for n in number][lose_one:]


class Counter:
    def __init__(self, start=0, load_s=0, meeting=None, fail=False):
        time.sleep(load_s)
        if meeting:
            meet(*meeting)
        if fail:
            raise OSError("the weights are missing")
        self.total = start

    def __call__(self, by=1):
        self.total += by
        return self.total

    def peek(self):
        return self.total

    def do(self, what):
        return act(what)

    def held_until(self, path):
        wait_for(path)
        return "late"

    def _private(self):
        return "secret"


class Downloader:
    def __init__(self, folder, then_s=0):
        from huggingface_hub import hf_hub_download

        self.text = Path(hf_hub_download("a/b", "weights", cache_dir=folder)).read_text()
        time.sleep(then_s)

    def __call__(self):
        return self.text


class Threaded:
    def __init__(self):
        import torch

        self.torch = torch

    def __call__(self, gate=None):
        if gate:
            wait_for(gate)
        return self.torch.get_num_threads()


def note(log, line):
    with open(log, "a") as file:
        print(line, file=file)


def logged(prompt, log, gate=None):
    """Notes that it ran, and then waits at the gate, if there is one."""
    note(log, prompt)
    if gate:
        wait_for(gate)
    return act(prompt)


async def gated(prompt=None, gate=None):
    while gate and not os.path.exists(gate):
        await asyncio.sleep(0.005)
    return os.getpid()


def where(name=None):
    return os.environ.get(name) if name else os.getpid()


def where_all(item, size=0, gate=None):
    if gate:
        wait_for(gate)
    return [os.getpid()] * len(item)


def bad_replica(prompt):
    return act("kill" if os.environ["FLAVOUR"] == "bad" else prompt)


def hold_the_gil(seconds):
    return ctypes.PyDLL(None).sleep(seconds)


def exit_with_a_thread_running():
    import threading

    threading.Thread(target=time.sleep, args=[1000]).start()
    sys.exit("no more")


def chatter(prompt):
    import logging

    print("printed")
    logging.getLogger("mine").debug("hidden")
    logging.getLogger("mine").info("informed")
    logging.getLogger("mine").error("first\nsecond")


def firehose(n, size, log=None):
    for number in range(n):
        if log:
            note(log, number)
        yield number.to_bytes(4) + bytes(size)


async def firehose_async(n, size, log=None):
    for item in firehose(n, size, log):
        yield item


def arrays_then_die(marker, vary=False, short=False):
    import numpy as np

    first = not os.path.exists(marker)
    for number in range(1 if short and not first else 4):
        if number == 2 and first:
            wait_for(marker)
            os._exit(1)
        yield Progress(number + 1, 4)
        yield np.full(100_000, number + (vary and not first))


def wrong_event():
    yield Progress(0.5, 1)


def nested(depth):
    value = 0
    for level in range(depth):
        value = [value] if level % 2 else {"k": value}
    return value


def zeros(size):
    if isinstance(size, str):
        raise ValueError(size)
    return bytes(size)


def fits(weight, room, log):
    note(log, len(weight))
    if sum(weight) > room:
        raise MemoryError
    return weight


def sign(number):
    if number == 0:
        raise ValueError("zero has no sign")
    return bytearray() if number == 99 else number > 0


def with_neighbours(number):
    return [number] * len(number)


class Stubborn:
    """Notes SIGTERM, and does not leave."""

    def __init__(self, log):
        self.log = log
        signal.signal(signal.SIGTERM, lambda *_: note(log, "SIGTERM"))

    def __call__(self):
        note(self.log, "called")
        while True:
            time.sleep(1)


class Fragile:
    """Cannot load while `broken` exists."""

    def __init__(self, broken):
        if os.path.exists(broken):
            raise OSError("no more")

    def __call__(self, prompt=None):
        return act(prompt)

    def flavour(self):
        return act(os.environ["FLAVOUR"])


async def gated_echo(prompt, gate):
    while not os.path.exists(gate):
        await asyncio.sleep(0.005)
    return prompt


class Sleeper:
    def __call__(self):
        return None

    def sleep(self, seconds):
        return seconds

    def stop_profile(self):
        return "mine"


def count_until(n, fails_at):
    for number in range(n):
        if number == fails_at:
            raise ValueError(number)
        yield number


class Refuser:
    """Raises for each array, and counts those that are still in memory without a collection."""

    def __init__(self):
        gc.disable()
        self.seen = []

    def __call__(self, array):
        self.seen.append(weakref.ref(array))
        raise ValueError("on purpose")

    def alive(self):
        return sum(each() is not None for each in self.seen)


def index_on_gpu(index):
    import torch

    return torch.arange(4, device="cuda")[torch.tensor([index], device="cuda")].item()
