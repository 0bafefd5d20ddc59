"""The messages between the orchestrator and a stage. Control calls and RPCs are in calls.py.

A field typed `Any` holds a user's value; codec.py says which values can cross."""

from typing import Any, Literal

from msgspec import Struct

from .calls import Call

# A producer pauses once its unread events cost this many bytes.
STREAM_WINDOW = 16 * 2**20


class Tagged(Struct, frozen=True, tag=True, array_like=True):
    """A struct that is encoded as an array, with its class's name first."""


# Events: what a request reports while a stage works on it. `item` is set by a stage with `each`.


class TextDelta(Tagged, frozen=True):
    """The next part of a stage's text. The last two fields are set only if they were asked for."""

    text: str
    stage: str = ""
    item: int | None = None
    reasoning: str | None = None  # With `stream_reasoning`.
    logprobs: list[dict[str, Any]] | None = None  # With `token_logprobs`.


class Progress(Tagged, frozen=True):
    """A report that `step` of `total` steps are done."""

    step: int
    total: int
    stage: str = ""
    item: int | None = None


class Preview(Tagged, frozen=True):
    """Unfinished pictures, after `step` steps."""

    images: list[Any]
    stage: str = ""
    step: int = 0
    item: int | None = None


class Chunk(Tagged, frozen=True):
    """One item from a generator."""

    value: Any
    stage: str = ""
    item: int | None = None


StageEvent = TextDelta | Progress | Preview | Chunk


# Fields of messages.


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

    def __hash__(self) -> int:
        return hash((self.queue_s, self.run_s))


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

    kind: Literal["ConfigError", "InvalidRequest", "PromptTooLong", "StageError", "StageDied"]
    message: str
    traceback: str = ""


# To a stage.


class Load(Tagged, frozen=True):
    """Describes one worker, and tells it to build its engine. This is the answer to `Hello`."""

    stage: str
    replica: int
    options: Any  # The stage's options. They arrive as plain data, which `kind` converts back.
    threads: int
    pins: dict[str, str] = {}  # The commits and fingerprints that the stage first loaded.
    # These are for an attached stage.
    owner: str = ""  # A token by which the stage recognises a peer that reconnects.
    restarting: bool = False  # An earlier worker of this replica had become ready.
    fresh: bool = False  # The stage must start a new process.
    # `launch` fills these in.
    kind: str = ""  # The class of the options, as file.py:Name or package.module:Name.
    rank: int = 0
    rank_count: int = 1
    import_path: list[str] = []
    log_level: int = 0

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

    The worker fills in `methods`, `controls`, `ranks` and `pins`; an engine sets the rest."""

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


# Both ways.


class Rendezvous(Tagged, frozen=True):
    """Rank 0 reports the address at which it waits for the other ranks.

    Each of the others asks with an empty Rendezvous, and gets rank 0's as the answer."""

    host: str = ""
    port: int = 0


class Release(Tagged, frozen=True):
    """These shared-memory segments go back to the side that made them."""

    segments: list[int]


ToStage = Load | Submit | Share | InputChunks | Credit | Abort | Call | Threads | Shutdown
ToRanks = Step | Preempt
Report = Emit | Taken | Stepped | Done | Failed | Dropped  # What becomes of a request.
FromStage = Hello | Downloading | Ready | Report | Reply | Died
Message = ToStage | ToRanks | FromStage | Rendezvous | Release
