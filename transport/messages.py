"""The messages between the orchestrator and a stage. Control calls and RPCs are in calls.py.

A field typed `Any` holds a user's value; codec.py says which values can cross."""

from collections import Counter
from collections.abc import Iterator
from typing import Any, Literal, get_args

from msgspec import Struct, structs

from .calls import Call
from .errors import OmniError

# A producer pauses once its unread events cost this many bytes.
STREAM_WINDOW = 16 * 2**20
CALL_WINDOW = 64 * 2**20  # A function may leave this much of a call's events unread before that.


class Tagged(Struct, frozen=True, tag=True, array_like=True):
    """A struct that is encoded as an array, with its class's name first."""


# Events: what a request reports while a stage works on it. `item` is set by a stage with `each`,
# and `call` for a stage that a function has called.


class TextDelta(Tagged, frozen=True):
    """The next part of a stage's text. `reasoning` and `logprobs` come only when asked for."""

    text: str
    stage: str = ""
    item: int | None = None
    reasoning: str | None = None  # With `stream_reasoning`.
    logprobs: list[dict[str, Any]] | None = None  # With `token_logprobs`.
    call: int | None = None


def joined(deltas: list[TextDelta]) -> TextDelta:
    """Return one delta for several in a row."""
    return structs.replace(
        deltas[0],
        text="".join([delta.text for delta in deltas]),
        reasoning="".join([delta.reasoning or "" for delta in deltas]) or None,
        logprobs=[entry for delta in deltas for entry in delta.logprobs or ()] or None,
    )


class Progress(Tagged, frozen=True):
    """A report that `step` of `total` steps are done."""

    step: int
    total: int
    stage: str = ""
    item: int | None = None
    call: int | None = None


class Preview(Tagged, frozen=True):
    """Unfinished pictures, after `step` steps."""

    images: list[Any]
    stage: str = ""
    step: int = 0
    item: int | None = None
    call: int | None = None


class Chunk(Tagged, frozen=True):
    """One item from a generator."""

    value: Any
    stage: str = ""
    item: int | None = None
    call: int | None = None


StageEvent = TextDelta | Progress | Preview | Chunk


# Fields of messages.

ErrorName = Literal[
    "ConfigError",
    "InvalidRequest",
    "PromptTooLong",
    "StageAsleep",
    "StageError",
    "StageDied",
    "DeadlineExceeded",
]


class Signature(Struct, frozen=True):
    """The keyword arguments that a stage takes."""

    names: frozenset[str]
    required: frozenset[str] = frozenset()
    numbers: frozenset[str] = frozenset()
    takes_any: bool = False

    @property
    def text_argument(self) -> str | None:
        """The argument that receives a bare string, if there is one."""
        return next((name for name in ("text", "prompt", "input") if name in self.names), None)


class StageStats(Struct, frozen=True, array_like=True):
    """One request's time in one stage."""

    queue_s: float
    run_s: float
    largest_batch: int
    peak_memory_mb: float
    seconds: dict[str, float] | None = None  # The time in each component of a model.
    counts: dict[str, int] | None = None  # The work that caches did and saved.
    reused: bool = False  # The output came from the result cache.

    def __hash__(self) -> int:
        return hash((self.queue_s, self.run_s))

    def plus(self, more: "StageStats") -> "StageStats":
        """Return the statistics of two runs of one stage, such as two items or two calls."""
        return StageStats(
            queue_s=self.queue_s + more.queue_s,
            run_s=self.run_s + more.run_s,
            largest_batch=max(self.largest_batch, more.largest_batch),
            peak_memory_mb=max(self.peak_memory_mb, more.peak_memory_mb),
            seconds=_added(self.seconds, more.seconds),
            counts=_added(self.counts, more.counts),
            reused=self.reused and more.reused,
        )


def _added(first: dict[str, Any] | None, second: dict[str, Any] | None) -> dict[str, Any] | None:
    if not (first and second):
        return first or second
    counter = Counter(first)
    counter.update(second)
    return dict(counter)


class StageDone(Struct, frozen=True):
    """A stage has finished its work on the request. This event never crosses a channel."""

    stage: str
    output: Any
    stats: StageStats
    params: dict[str, Any]


class Shape(Struct, frozen=True, array_like=True):
    """Names an output's class, and those of the structs in its fields, which travel as maps."""

    kind: str
    parts: "dict[str, Shape]"


class Mark(Struct, frozen=True, array_like=True, gc=False):
    """A position in a request's stream. A retry continues from the last one."""

    counts: tuple[int, int, int] = (0, 0, 0)  # Deltas and chunks; Progress; Preview.
    checksum: int = 0  # Of the deltas and chunks.
    cost: int = 0  # The bytes of all events so far that count against STREAM_WINDOW.


class Resume(Struct, frozen=True, array_like=True):
    """What a retry needs to continue the stream of the last attempt."""

    mark: Mark
    tokens: list[int]  # The tokens of the text that was streamed.
    credit: int  # The last `Credit.cost`.


class Fault(Struct, frozen=True):
    """An exception in a stage. `kind` names the error class that the caller gets."""

    kind: ErrorName
    message: str
    traceback: str = ""


def name_of_error(error: OmniError) -> ErrorName:
    """Return the nearest of an error's classes that a `Fault` can name."""
    kinds: Iterator[Any] = (kind.__name__ for kind in type(error).__mro__)
    return next((name for name in kinds if name in get_args(ErrorName)), "StageError")


# To a stage.


class Load(Tagged, frozen=True):
    """Describes one worker, and tells it to build its engine. This is the answer to `Hello`."""

    stage: str
    replica: int
    options: Any  # The stage's options. They arrive as plain data, which `kind` converts back.
    threads: int
    pins: dict[str, str] = {}  # The commits and fingerprints that the stage first loaded.
    identifies: bool = False  # The stage must fill in `Ready.identity`.
    # These are for an attached stage.
    owner: str = ""  # A token by which the stage recognises a peer that reconnects.
    restarting: bool = False  # An earlier worker of this replica had become ready.
    fresh: bool = False  # The stage must start a new process.
    # `launch` fills these in.
    kind: str = ""  # The class of the options, as file.py:Name or package.module:Name.
    rank: int = 0
    rank_count: int = 1
    downloaded: bool = False  # An earlier worker on this machine has loaded the same weights.
    import_path: list[str] = []
    log_level: int = 0
    pickles: dict[str, bytes] = {}  # The callables that the options name, from a config in Python.

    @property
    def label(self) -> str:
        """The name in logs and process titles: "painter:0", or "painter:0.1" for a rank."""
        return f"{self.stage}:{self.replica}" + (f".{self.rank}" if self.rank_count > 1 else "")


class Submit(Tagged, frozen=True):
    """Run a request. It ends with one `Done`, `Failed` or `Dropped`."""

    id: int
    inputs: dict[str, Any]
    params: dict[str, Any]
    stream: bool
    priority: int = 0
    keep_items: bool = True  # The list of a generator's items is wanted, whatever its size.
    resume: Resume | None = None
    timed: bool = False  # Report each step with `Stepped`.
    followed: bool = False  # A later stage will read from this request.
    piped: bool = False  # A later stage reads its stream, and can make it pause.
    output_wanted: bool = True  # False if only its events are read.
    inlet: str | None = None  # The name of the input that follows in `InputChunks`.
    tenant: str | None = None  # Whose fair share the request counts against.
    cache_salt: str | None = None  # Only requests with equal salts may share cached prefixes.
    # How many requests were running when an earlier attempt ran out of memory.
    oom_batch_size: int = 0
    called: bool = False  # The inputs come from a function's call, so no edge transforms them.
    seeded_calls: frozenset[str] = frozenset()  # The callees whose calls need `StartCall.digest`.


class Share(Tagged, frozen=True):
    """Arguments that Submits in later frames refer to. An empty Share withdraws those of its id.

    A Share must be the last message of its frame, where the receiving codec looks for it."""

    id: int
    inputs: dict[str, Any]
    params: dict[str, Any]


class InputChunks(Tagged, frozen=True):
    """More of a request's streamed input."""

    id: int
    chunks: list[Any]
    ended: bool


class Credit(Tagged, frozen=True):
    """The consumer has read a request's events up to this `Mark.cost`."""

    id: int
    cost: int


class Abort(Tagged, frozen=True):
    """Stop a request. The stage confirms with `Dropped`, unless the request has ended."""

    id: int


class Step(Tagged, frozen=True):
    """Rank 0 tells the other ranks to step these requests. `marks` are from `Engine.mark`."""

    ids: list[int]
    marks: list[int]


class Preempt(Tagged, frozen=True):
    """The scheduler takes a request's memory back. Rank 0 passes this on to the other ranks."""

    id: int


class Threads(Tagged, frozen=True):
    """Use this many CPU threads from now on."""

    count: int


class Shutdown(Tagged, frozen=True):
    """Close all jobs and exit."""


# From a stage.


class Hello(Tagged, frozen=True):
    """The stage is connected and waits for `Load`."""

    pid: int = 0
    time: float = 0  # `time.time()` on the stage's machine.
    clock: float = 0  # `time.perf_counter()` on the stage's machine.


class Downloading(Tagged, frozen=True):
    """The stage has started or finished downloading from the hub."""

    active: bool


class Ready(Tagged, frozen=True):
    """The stage has loaded, and this is what it can do. It is sent again after any change.

    The worker fills in `methods`, `controls`, `ranks`, `pins` and `identity`."""

    signature: Signature
    mode: str
    reason: str = ""
    revision: str | None = None
    weight_bytes: int = 0
    shares_threads: bool = False
    takes_lora: bool = False  # The `lora` parameter names adapters.
    methods: dict[str, bool] = {}  # What an RPC may call, and whether each needs a drain.
    controls: frozenset[str] = frozenset()  # The `method` of each public control that it handles.
    schemas: dict[str, dict[str, Any]] = {}  # A JSON Schema for each argument.
    makes: str = ""  # "image", "video", "audio" or "transcript", if that is known.
    ranks: list[tuple[int, int]] = []  # Each rank's pid and `weight_bytes`.
    pins: dict[str, str] = {}  # The commits and fingerprints that this process loaded.
    identity: str = ""  # A hash of all that its outputs depend on, for the result cache.


class Emit(Tagged, frozen=True, gc=False):
    """One event of a request's stream, and the stream's position after it."""

    id: int
    event: StageEvent
    mark: Mark
    tokens: list[int]  # Sampled since the last event.


class Taken(Tagged, frozen=True):
    """The request has taken this many chunks of its streamed input."""

    id: int
    count: int


class Stepped(Tagged, frozen=True):
    """These requests shared a step. The times are from the stage's `perf_counter`."""

    ids: list[int]
    began: float
    ended: float


class Dropped(Tagged, frozen=True):
    """The stage has let go of an aborted request, or of a call that had expired.

    With `oom_batch_size`, the request ran out of memory while that many were running, and must be
    submitted again. The stage cannot restart it: the first attempt may have changed its inputs."""

    id: int
    oom_batch_size: int = 0


class Done(Tagged, frozen=True):
    """A request's output."""

    id: int
    output: dict[str, Any]
    stats: StageStats
    params: dict[str, Any]  # The values that the stage settled on.
    warnings: list[str]
    used_seed: bool = True  # False if any other seed would have given the same output.


class Reply(Tagged, frozen=True):
    """The answer to a call."""

    id: int
    value: Any
    changed: bool = False  # The RPC changed the stage's state, so a new process must repeat it.


class Failed(Tagged, frozen=True):
    """The request or the call with this id has raised."""

    id: int
    fault: Fault
    changed: bool = False  # As in `Reply`.


class Died(Tagged, frozen=True):
    """The death sentinel: a stage's last message. Before `Ready`, it carries the load error."""

    fault: Fault


# Between a function with `calls` and the orchestrator. `id` is the function's request, and `call`
# is the function's own number for one of its calls.


class StartCall(Tagged, frozen=True):
    """Call a stage. Unless it is cancelled, the call ends with `CallReturned` or `CallRaised`."""

    id: int
    call: int
    stage: str
    arguments: dict[str, Any]
    stream: bool
    digest: int  # Of the arguments, for the call's seed to derive from.


class CancelCall(Tagged, frozen=True):
    """The function no longer waits for this call."""

    id: int
    call: int


class CallCredit(Tagged, frozen=True):
    """The function has read a call's events up to this `CallEmit.cost`."""

    id: int
    call: int
    cost: int


class CallEmit(Tagged, frozen=True):
    """One event of a streamed call. `cost` is the bytes of all its events so far."""

    id: int
    call: int
    event: StageEvent
    cost: int


class CallReturned(Tagged, frozen=True):
    """A call's output, by field."""

    id: int
    call: int
    stage: str
    shape: Shape
    output: dict[str, Any]
    stats: StageStats
    params: dict[str, Any]


class CallRaised(Tagged, frozen=True):
    """A call's error."""

    id: int
    call: int
    fault: Fault
    stage: str | None


FromCaller = StartCall | CancelCall | CallCredit
ToCaller = CallEmit | CallReturned | CallRaised


# Both ways.


class Rendezvous(Tagged, frozen=True):
    """Rank 0 reports the address at which it waits for the other ranks.

    Each of the others asks with an empty Rendezvous, and gets rank 0's as the answer."""

    host: str = ""
    port: int = 0


class Release(Tagged, frozen=True):
    """These shared-memory segments go back to the side that made them."""

    segments: list[int]


ToStage = (
    Load | Submit | Share | InputChunks | Credit | Abort | Call | ToCaller | Threads | Shutdown
)
ToRanks = Step | Preempt
Report = Emit | Taken | Stepped | Done | Failed | Dropped | FromCaller  # What becomes of a request.
FromStage = Hello | Downloading | Ready | Report | Reply | Died
Message = ToStage | ToRanks | FromStage | Rendezvous | Release
