"""Starts stage processes by forking a server that has already imported the model libraries.

A model stage's process spends most of its start on imports, which adds up in tests with many ranks.
A forked worker is still a process of its own, with its own environment, session and exit status.
It has no GPU, and misses variables that are read only at start-up, such as glibc's.
"""

import atexit
import functools
import importlib
import json
import os
import signal
import socket
import subprocess
import sys
import traceback
from unittest import mock

from omnistage.workers.__main__ import importing, main

PRELOADED = [
    "omnistage.workers.diffusion.engine",
    "omnistage.workers.ranks.lockstep",
    "omnistage.workers.text.engine",
    "diffusers.pipelines.flux.pipeline_flux",
    "diffusers.pipelines.stable_diffusion.pipeline_stable_diffusion",
    "torch.distributed.fsdp",
]


def forking():
    """Return a context in which the process launcher forks its workers from the server."""
    _server()
    stand_in = mock.Mock(wraps=subprocess, Popen=_ForkedWorker)
    return mock.patch("omnistage.stages.launch.process.subprocess", stand_in)


@functools.cache
def _server():
    """Start the server, and return a socket to it. The server exits when that closes."""
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with theirs:
        env = os.environ | {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
        process = subprocess.Popen([sys.executable, "-P", "-u", __file__], stdin=theirs, env=env)
    atexit.register(process.wait)
    atexit.register(ours.close)
    assert ours.recv(16) == b"ready"
    return ours


class _ForkedWorker:
    """Has the parts of `subprocess.Popen` that the process launcher uses."""

    def __init__(self, command, *, env, pass_fds, **_):
        (output, output_end), (report, report_end) = os.pipe(), os.pipe()
        request = json.dumps([command[-3:-1], env, os.getcwd()]).encode()
        socket.send_fds(_server(), [request], [*pass_fds, output_end, report_end])
        os.close(output_end)
        os.close(report_end)
        self.stdout, self._report = os.fdopen(output, "rb"), os.fdopen(report)
        self.pid = int(self._report.readline())

    def wait(self):
        with self._report:
            return int(self._report.readline())


def _serve():
    with importing():
        for name in PRELOADED:
            importlib.import_module(name)
    requests = socket.socket(fileno=0)
    requests.send(b"ready")
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The kernel then reaps the children.
    while (received := socket.recv_fds(requests, 2**20, 3))[0]:
        request, descriptors, *_ = received
        if os.fork() == 0:
            try:
                _run_worker(json.loads(request), *descriptors)
            except BaseException:
                traceback.print_exc()
                os._exit(1)
            os._exit(0)
        for descriptor in descriptors:
            os.close(descriptor)


def _run_worker(request, lifeline, output, report):
    """Fork the worker, and write its pid and then its return code to `report`."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    if pid := os.fork():
        os.close(output)
        os.write(report, b"%d\n" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
        return
    os.setsid()
    os.write(report, b"%d\n" % os.getpid())
    os.close(report)
    os.dup2(output, 1)
    os.dup2(output, 2)
    arguments, env, folder = request
    sys.argv[1:] = *arguments, str(lifeline)
    os.environ.update(env)
    os.chdir(folder)
    main()


if __name__ == "__main__":
    _serve()
