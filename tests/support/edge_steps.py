"""Functions for the tests of edges, conditions and maps."""

import asyncio
import itertools
import os
import sys
import time
from pathlib import Path

import numpy as np

from omnistage import InvalidRequest, TextDelta


def note(log, line):
    if log:
        with open(log, "a") as file:
            print(line, file=file)


def wait_for(path):
    while not os.path.exists(path):
        time.sleep(0.005)


def die_once(marker):
    if marker and not os.path.exists(marker):
        Path(marker).touch()
        os._exit(9)


def echo(value=None, log=None):
    note(log, value)
    if isinstance(value, str) and value == "bad":
        raise ValueError("a bad value")
    return value


def both(a=None, b=None):
    return [a, b]


def doubled(value):
    return [2 * each for each in value]


def words(text):
    return text.split()


def upper(text):
    if text == "refuse":
        raise InvalidRequest("not that word")
    return text.upper()


def pid_of(_):
    return os.getpid()


def is_long(text):
    if text.startswith("/"):
        wait_for(text)
    if text == "exit":
        sys.exit(3)
    return len(text) > 3


async def not_plain(value):
    return value


async def backwards(value, gate):
    """Item 0 ends only when item 1 has."""
    while value == 0 and not os.path.exists(gate):
        await asyncio.sleep(0.005)
    for part in "ab":
        yield f"{value}{part}"
    Path(gate).touch()


async def hold(value, log):
    note(log, f"began {value}")
    try:
        if value == "bad":
            raise ValueError("a bad value")
        await asyncio.Event().wait()
    finally:
        note(log, f"ended {value}")


async def say(parts, gate=None, fail=False, crash=None):
    """With a gate, it stops before its last part until that file exists."""
    for number, part in enumerate(parts):
        if number == len(parts) - 1:
            while gate and not os.path.exists(gate):
                await asyncio.sleep(0.005)
            die_once(crash)
            if fail:
                raise ValueError("lost its voice")
        yield TextDelta(part) if isinstance(part, str) else part


def count(n=None, log=None, kib=0):
    try:
        for number in itertools.count() if n is None else range(n):
            note(log, number)
            yield np.full(kib * 128, number) if kib else number
    finally:
        note(log, "closed")


def collect(pieces, gate=None, most=None, crash=None, crash_at=1):
    """Opens the gate at its first piece."""
    got = []
    for piece in itertools.islice(pieces, most):
        got.append(int(piece[0]) if isinstance(piece, np.ndarray) else piece)
        if gate:
            Path(gate).touch()
        if len(got) == crash_at:
            die_once(crash)
    return got


def relay(pieces, gate=None):
    for piece in pieces:
        if gate:
            Path(gate).touch()
        yield piece


async def collect_async(pieces, gate=None):
    return [piece async for piece in relay_async(pieces, gate)]


async def relay_async(pieces, gate=None):
    async for piece in pieces:
        if gate:
            Path(gate).touch()
        yield piece


async def misread(pieces):
    return list(pieces)


def watch(pieces, log=None, fail_at=None, wait=None):
    total = 0
    try:
        for piece in pieces:
            note(log, piece)
            if wait:
                wait_for(wait)
            if piece == fail_at:
                raise ValueError("a bad piece")
            total += 1
    finally:
        note(log, "closed")
    return total


def after_gate(value, wait):
    wait_for(wait)
    return value


def make(kind, mib, fill=1):
    if kind == "image":
        from PIL import Image

        return Image.new("L", (1024, int(1024 * mib)), fill)
    array = np.full(int(mib * 2**20), fill, np.uint8)
    if kind == "tensor":
        import torch

        return {"nested": [torch.from_numpy(array)]}
    return array


def total(value, spoil=False, wait=None, crash=None):
    if wait:
        Path(f"{wait}.entered").touch()
        wait_for(wait)
    array = np.asarray(value["nested"][0] if isinstance(value, dict) else value)
    answer = int(array.sum())
    if spoil:
        array[:] = 0
    die_once(crash)
    return answer
