"""A user's worker extensions and stage type."""

from typing import ClassVar

from msgspec import Struct

from omnistage import WorkerExtension, rpc_method
from omnistage.plugin import Engine, Limits, Need, Ready, Signature, StageOptions


class Surgeon(WorkerExtension):
    def setup(self):
        self.calls = 0

    @rpc_method(drain=False)
    async def describe(self):
        self.calls += 1
        return [self.stage, self.replica, type(self.model).__name__, self.calls]

    @rpc_method
    def negate(self, name):
        self.model.get_parameter(name).data.neg_()

    @rpc_method
    def fail(self):
        raise ZeroDivisionError("on purpose")

    def undeclared(self):
        return "secret"


class Clashing(WorkerExtension):
    @rpc_method
    def start_profile(self):
        return None


class Unrelated:
    pass


class Total(Struct):
    total: int


class SumOptions(StageOptions, frozen=True, kw_only=True, tag="sum"):
    output_type: ClassVar = Total
    engine: ClassVar = "tests.support.extensions:SumEngine"

    start: int = 0


class SumEngine(Engine):
    """Adds one of a request's numbers at each step."""

    def __init__(self, options, threads):
        self.start = options.start
        self.limits = Limits(options.max_batch_size)
        self.ready = Ready(Signature(frozenset({"numbers"}), frozenset({"numbers"})), "batched")
        self.methods = {"start": lambda: self.start}

    def open(self, job):
        job.state = [self.start, *job.inputs["numbers"]]
        job.need = Need("sum")

    def step(self, jobs):
        for job in jobs:
            job.state[:2] = [sum(job.state[:2])]
            if len(job.state) == 1:
                job.output = {"total": job.state[0]}

    def close(self, job):
        pass


class PostOptions(SumOptions, frozen=True, kw_only=True, tag="post"):
    address: str = ""
