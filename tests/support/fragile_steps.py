"""Stages that keep state, break their device, or make damaged sound."""

import ctypes
import os
import signal
import threading
from pathlib import Path

import numpy as np

from omnistage import Audio, InvalidRequest, WorkerExtension, rpc_method


class Scale:
    def __init__(self):
        self.factors = []

    def __call__(self, number):
        return number * int(np.prod(self.factors))

    def times(self, *factors):
        for factor in factors:
            self.factors.append(int(factor))

    def read(self, path):
        self.factors = [int(Path(path).read_text())]

    def log(self, path):
        with open(path, "a") as file:
            print(self.factors, file=file)


class Edits(WorkerExtension):
    @rpc_method
    def add(self, amount):
        self.model.lm_head.weight.data += amount

    @rpc_method(drain=False)
    def first(self):
        return self.model.lm_head.weight[0, 0].item()


class Device:
    lost = False

    def __call__(self, prompt):
        self.lost |= prompt == "fatal"
        if self.lost:
            raise RuntimeError("CUDA error: an illegal memory access was encountered")
        if prompt == "refused":
            raise InvalidRequest("no")
        if prompt != "fine":
            raise RuntimeError(f"cannot read {prompt}")
        return prompt


def note(prompt):
    print("checking", prompt)
    if prompt == "crash":
        os._exit(3)
    if prompt.startswith("raise"):
        raise KeyboardInterrupt(prompt)
    return signal.getitimer(signal.ITIMER_REAL)[0]


def nap(seconds):
    ctypes.PyDLL(None).usleep(round(seconds * 1e6))  # In native code, holding the GIL.
    return seconds


def flood(variable):
    os.write(1, (b"\xff noise" * 200 + b"\n") * 2000)
    return os.environ[variable]


def mark(words):
    for row in words:
        row.append("end")
    if any("bad" in row for row in words):
        raise ValueError("a bad row")
    return words


def sound(sample):
    return {"clips": [Audio(np.array([0.0, sample]), 8000)]}


def sounds(sample):
    yield sound(sample)


def allowed(prompt):
    if prompt == "stuck":
        threading.Event().wait()
    if prompt == "busy":
        ctypes.PyDLL(None).sleep(600)  # Holds the GIL.
    if prompt == "crash":
        os._exit(3)
    return True


def echo(prompt):
    return prompt
