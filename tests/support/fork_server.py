"""Starts the tests' processes by forking servers that have already done the imports.

Imports are most of a stage's start: seconds for a model, and tenths of a second for a function.
After `install`, `subprocess.Popen` forks stage processes, `python -m omnistage` and Python files.
A forked process has the arguments, environment, folder, descriptors and session that were asked
for, and its own exit status. It differs from a new interpreter in these ways:

- Its parent is not the process that started it.
- It has modules that it has not imported, and shares their memory and its hash seed with others.
- It may see no GPU, and it misses variables that are read only at start-up, such as glibc's.
  A change to one of `READ_AT_START` gets a new interpreter instead.

Mark a test `real_processes` if its claim depends on any of this, or is about how a process starts.
Mark it `preloaded_torch` if its function stages import torch, to fork them as models are forked.
"""

import atexit
import fcntl
import functools
import gc
import importlib
import inspect
import io
import json
import os
import runpy
import select
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar

# What each server imports. A function stage must not find torch imported, so it has its own.
PRELOADED = {
    "program": ["omnistage.cli.main", "omnistage.cli.serve", "PIL.Image", "numpy"],
    "stage": ["omnistage.workers.__main__", "omnistage.workers.function.engine", "numpy"],
    "model": [
        "omnistage.workers.__main__",
        "omnistage.workers.diffusion.engine",
        "omnistage.workers.function.engine",
        "omnistage.workers.ranks.lockstep",
        "omnistage.workers.task.engine",
        "omnistage.workers.text.engine",
        "diffusers.pipelines.flux.pipeline_flux",
        "diffusers.pipelines.stable_diffusion.pipeline_stable_diffusion",
        "torch.distributed.fsdp",
        "transformers.models.llama.modeling_llama",
    ],
}
READ_AT_START = ("HF_", "HOME", "LD_", "DIFFUSERS_", "TRANSFORMERS_", "PYTHONHASHSEED")

# The running test's markers set these.
enabled = True
function_server = "stage"
_stage_server = ContextVar("stage_server")  # Set while a launcher starts a stage's process.


@contextmanager
def servers(*, eager):
    """Run the servers, and yield the folder of their sockets.

    Unless `eager`, a server imports nothing until its first request, which has to wait for that."""
    with ExitStack() as stack:
        # A socket's path holds about 100 bytes, which a long TMPDIR would use up.
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="forks-", dir="/tmp"))
        # Threads and CUDA do not survive a fork.
        env = os.environ | {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
        for name in PRELOADED:
            with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
                listener.bind(f"{folder}/{name}")
                listener.listen(128)
                server = subprocess.Popen(
                    [sys.executable, "-P", __file__, str(listener.fileno()), str(int(eager))],
                    env=env,
                    stdin=subprocess.PIPE,
                    pass_fds=[listener.fileno()],
                )
            stack.enter_context(server)
            stack.callback(server.kill)
        yield folder


def install(folder):
    """Make this process fork its children from the servers in `folder`."""
    from omnistage.stages.launch.process import ProcessLauncher
    from omnistage.stages.options.common import ModelOptions

    spawn = ProcessLauncher.spawn

    def spawn_from_server(launcher, address):
        is_model = isinstance(launcher.options, ModelOptions)
        token = _stage_server.set("model" if is_model else function_server)
        try:
            spawn(launcher, address)
        finally:
            _stage_server.reset(token)

    ProcessLauncher.spawn = spawn_from_server  # Ray would pickle a subclass, and this module too.
    ForkingPopen.folder, ForkingPopen.settings = folder, _start_settings(os.environ)
    subprocess.Popen = ForkingPopen


def _start_settings(env):
    return {name: value for name, value in env.items() if name.startswith(READ_AT_START)}


class ForkingPopen(subprocess.Popen):
    """Forks the commands that a server can run, and starts all others as usual."""

    folder = settings = None  # The servers' sockets, and their values of `READ_AT_START`.
    _report = None  # For a forked process, the connection on which its return code arrives.

    def _execute_child(self, *arguments):
        call = inspect.signature(super()._execute_child).bind(*arguments).arguments
        env = dict(os.environ if call["env"] is None else call["env"])
        if not (server := self._server_for(call, env)):
            return super()._execute_child(*arguments)
        standard = enumerate([call["p2cread"], call["c2pwrite"], call["errwrite"]])
        descriptors = {number: number if fd == -1 else fd for number, fd in standard}
        descriptors |= {fd: fd for fd in call["pass_fds"]}
        request = {
            "command": call["args"][1:],
            "env": env,
            "cwd": os.path.abspath(call["cwd"] or "."),
            "numbers": list(descriptors),
            "new_session": call["start_new_session"],
        }
        self._report = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._report.connect(f"{self.folder}/{server}")
        message = json.dumps(request, default=os.fspath).encode()
        socket.send_fds(self._report, [message], list(descriptors.values()))
        self.pid = int(self._report.recv(32))
        pipes = ["p2cread", "p2cwrite", "c2pread", "c2pwrite", "errread", "errwrite"]
        self._close_pipe_fds(*(call[name] for name in pipes))

    def _server_for(self, call, env):
        """Return the name of the server that can run this call, or None."""
        if not enabled or call["preexec_fn"] or _start_settings(env) != self.settings:
            return None
        match call["args"]:
            case [sys.executable, "-m", "omnistage", *_]:
                return "program"
            case [sys.executable, file, *_] if str(file).endswith(".py"):
                return "program"
        return _stage_server.get(None)

    def poll(self):
        return super().poll() if self._report is None else self._collect(0)

    def wait(self, timeout=None):
        if self._report is None:
            return super().wait(timeout)
        if self._collect(timeout) is None:
            raise subprocess.TimeoutExpired(self.args, timeout)
        return self.returncode

    def _collect(self, timeout):
        """Wait up to `timeout` for the return code, unless another thread is waiting for it."""
        if self._waitpid_lock.acquire(timeout=-1 if timeout is None else max(timeout, 0)):
            try:
                if self.returncode is None and _readable([self._report], timeout):
                    with self._report:
                        self.returncode = int(self._report.recv(32))
            finally:
                self._waitpid_lock.release()
        return self.returncode


def _readable(files, timeout=None):
    """Return the readable descriptors. Unlike `select.select`, this takes numbers over 1023."""
    poll = select.poll()
    for file in files:
        poll.register(file, select.POLLIN)
    return [fd for fd, _ in poll.poll(None if timeout is None else max(timeout, 0) * 1000)]


@functools.cache
def _preload(name):
    gc.disable()  # A collection would write to the pages that the forks share.
    stderr = os.dup(2)
    with open(os.devnull, "w") as null:  # The libraries warn about what this machine lacks.
        os.dup2(null.fileno(), 2)
    try:
        for module in PRELOADED[name]:
            importlib.import_module(module)
    finally:
        os.dup2(stderr, 2)
        os.close(stderr)
    gc.freeze()
    gc.enable()


def _serve(listener, name, eager):
    """Fork for each request until stdin closes. Only the forked processes return from this."""
    if eager:
        _preload(name)
    while 0 not in _readable([0, listener]):
        _preload(name)
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The kernel then reaps the children.
        with listener.accept()[0] as connection:
            if os.fork() == 0:
                listener.close()
                return _fork_and_report(connection)
    os._exit(0)


def _fork_and_report(connection):
    """Fork again, and return in the child. The parent reports the child's return code."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    if pid := os.fork():
        try:
            connection.send(b"%d" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
        finally:
            os._exit(0)
    message, descriptors, *_ = socket.recv_fds(connection, 2**20, 16)
    request = json.loads(message)
    if request["new_session"]:
        os.setsid()
    connection.send(b"%d" % os.getpid())
    return request, descriptors


def _become(request, descriptors):
    """Give this process the state that a new interpreter would have."""
    numbers = request["numbers"]
    moved = [fcntl.fcntl(fd, fcntl.F_DUPFD, max(numbers) + 1) for fd in descriptors]
    for fd in descriptors:
        os.close(fd)
    for fd, number in zip(moved, numbers, strict=True):
        os.dup2(fd, number)
        os.close(fd)
    os.chdir(request["cwd"])
    os.environ.clear()
    os.environ.update(request["env"])
    _reopen_output(unbuffered="-u" in request["command"][:2] or "PYTHONUNBUFFERED" in os.environ)
    tempfile.tempdir = None
    paths = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    sys.path[:0] = [path for path in paths if path and path not in sys.path]
    if random := sys.modules.get("numpy.random"):
        random.seed()
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()
        torch.set_num_threads(int(os.environ["OMP_NUM_THREADS"]))


def _reopen_output(unbuffered):
    """The server's streams remember whether its own output was a file, a pipe or a terminal."""
    for fd, name in ((1, "stdout"), (2, "stderr")):
        old, raw = getattr(sys, name), io.FileIO(fd, "w", closefd=False)
        new = io.TextIOWrapper(
            raw if unbuffered else io.BufferedWriter(raw),
            old.encoding,
            old.errors,
            line_buffering=fd == 2 or raw.isatty(),
            write_through=unbuffered,
        )
        setattr(sys, name, new)
        setattr(sys, f"__{name}__", new)


def _run(command, folder):
    """Do what the interpreter does with these arguments."""
    match command:
        case ["-P", "-u", "-m", "omnistage.workers", *arguments]:
            sys.argv[1:] = arguments
            sys.modules["omnistage.workers.__main__"].main()
            atexit._run_exitfuncs()
            os._exit(0)  # Tearing down the model libraries would take a second.
        case ["-m", module, *arguments]:
            install(folder)
            sys.argv[1:] = arguments
            sys.path.insert(0, os.getcwd())
            runpy.run_module(module, run_name="__main__", alter_sys=True)
        case [file, *_]:
            install(folder)
            sys.argv[:] = command
            sys.path.insert(0, os.path.dirname(os.path.realpath(file)))
            runpy.run_path(os.path.abspath(file), run_name="__main__")


def _main():
    listener = socket.socket(fileno=int(sys.argv[1]))
    folder, name = os.path.split(listener.getsockname())
    request, descriptors = _serve(listener, name, eager=sys.argv[2] == "1")
    _become(request, descriptors)
    _run(request["command"], folder)


if __name__ == "__main__":
    _main()
