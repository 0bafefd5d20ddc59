"""The function stages that run on other machines in these tests."""

import os
import time

import numpy as np

from omnistage import TextDelta, WorkerExtension, rpc_method


def spell(word, gate=None):
    """Stream the letters. With `gate`, those after the third wait until that file exists."""
    for number, letter in enumerate(word):
        while gate and number == 3 and not os.path.exists(gate):
            time.sleep(0.005)
        yield TextDelta(letter)
    return os.getpid()


def make(size):
    return np.arange(size, dtype=np.int64)


def double(array):
    return 2 * array


def whereabouts(pause=0.0, gate=None):
    time.sleep(pause)
    while gate and not os.path.exists(gate):
        time.sleep(0.01)
    names = ("RAY_RAYLET_PID", "CUDA_VISIBLE_DEVICES", "OMP_NUM_THREADS", "OMNISTAGE_STAGE_KEY")
    return {name: os.environ.get(name) for name in names}


class Notebook(WorkerExtension):
    note = None

    @rpc_method
    def write(self, note):
        self.note = note

    @rpc_method(drain=False)
    def read(self):
        return self.note
