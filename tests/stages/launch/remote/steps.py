import os
import time

import numpy as np

from omnistage import TextDelta, WorkerExtension, rpc_method


def spell(word, pause=0.0):
    for letter in word:
        yield TextDelta(letter)
        time.sleep(pause)
    return os.getpid()


def make(size):
    return np.arange(size, dtype=np.int64)


def double(array):
    return 2 * array


def whereabouts(pause=0.0):
    time.sleep(pause)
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
