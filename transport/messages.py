"""Every type on the wire. Fields typed `Any` hold users' values; codec.py says which can cross."""

from typing import Any, Literal

from msgspec import Struct

# A producer pauses once the events that its reader has not taken cost this much.
STREAM_WINDOW = 16 * 2**20


class Tagged(Struct, frozen=True, tag=True, array_like=True):
    pass


# Events: what a request reports while a stage works on it. `item` is set by a stage with `each`.


class TextDelta(Tagged, frozen=True):
    """The next piece of a stage's text."""

    text: str
    stage: str = ""
    item: int | None = None


class Progress(Tagged, frozen=True):
    """`step` of `total` steps are done."""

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


# Parts of messages.


class Signature(Struct, frozen=True):
    """The keyword arguments that a stage takes."""

    names: frozenset[str]
    required: frozenset[str] = frozenset()
    numbers: frozenset[str] = frozenset()
    takes_any: bool = False

    @property
    def text_argument(self) -> str | None:
        return next((name for name in ("text", "prompt", "input") if name in self.names), None)


class StageStats(Struct, frozen=True, array_like=True):
    """One request's time in one stage."""

    queue_s: float
    run_s: float
    largest_batch: int
    peak_memory_mb: float
    seconds: dict[str, float] | None = None  # in each part of a model
    counts: dict[str, int] | None = None  # of the work that caches did and spared

    def __hash__(self) -> int:
        return hash((self.queue_s, self.run_s))


class Mark(Struct, frozen=True, array_like=True):
    """How far a request's stream has got. Another attempt goes on from here."""

    counts: tuple[int, int, int] = (0, 0, 0)  # deltas and chunks; Progress; Preview
    checksum: int = 0  # of the deltas and chunks
    cost: int = 0  # of the events that wait for their reader, in bytes


class Resume(Struct, frozen=True, array_like=True):
    mark: Mark
    tokens: list[int]  # those behind the text that was streamed
    credit: int


# To a stage.


class Load(Tagged, frozen=True):
    options: Any
    import_path: list[str]
    threads: int
    log_level: int
    stage: str = ""
    replica: int = 0
    kind: str = ""  # the class of the options, as file.py:Name or package.module:Name
    rank: int = 0
    owner: str = ""  # of an attached stage: the same again when it reconnects
    fresh: bool = False  # it is to start a new process
    pins: dict[str, str] = {}  # the commits and fingerprints that the stage first loaded


class Submit(Tagged, frozen=True):
    id: int
    inputs: dict[str, Any]
    params: dict[str, Any]
    stream: bool
    priority: int = 0
    keep_items: bool = True  # the list of a generator's items is wanted, whatever its size
    resume: Resume | None = None
    timed: bool = False  # its steps are wanted for a timeline
    followed: bool = False  # a later stage is to read from it
    piped: bool = False  # one does so while it runs, and it waits if that one is behind
    output_wanted: bool = True  # False if its events are all that anybody reads
    inlet: str | None = None  # the input that follows in InputChunks
    tenant: str | None = None  # whose fair share it counts against
    cache_salt: str | None = None  # only requests with equal salts may share cached prefixes
    crowd: int = 0  # the requests under way when an earlier attempt ran out of memory


class Share(Tagged, frozen=True):
    """Arguments that Submits in later frames refer to. The same id with none withdraws them.

    A Share must be the last message of its frame, where the receiving codec takes it."""

    id: int
    inputs: dict[str, Any]
    params: dict[str, Any]


class InputChunks(Tagged, frozen=True):
    """More of a request's streamed input."""

    id: int
    pieces: list[Any]
    ended: bool


class Credit(Tagged, frozen=True):
    """The reader has taken a request's events up to this `Mark.cost`."""

    id: int
    cost: int


class Abort(Tagged, frozen=True):
    id: int


class Call(Tagged, frozen=True):
    id: int
    method: str
    args: list[Any]
    kwargs: dict[str, Any]
    deadline: float  # seconds since the epoch; after it, the call is not started
    control: bool = False  # one of `Ready.controls`, for which the orchestrator picks the moment
    rank: int | None = None  # the only one to run it
    answer_from: int | None = 0  # None for a list of the answers of all that ran it
    carried: bool = False  # its paths are those of files that were sent ahead


class Step(Tagged, frozen=True):
    """From rank 0 to the others. `marks` are how far each request has got there."""

    ids: list[int]
    marks: list[int]


class Threads(Tagged, frozen=True):
    count: int


class Shutdown(Tagged, frozen=True):
    pass


# From a stage.


class Hello(Tagged, frozen=True):
    """The stage is connected and waits for Load."""

    pid: int = 0
    time: float = 0  # its machine's clocks: since the epoch,
    clock: float = 0  # and `perf_counter`


class Downloading(Tagged, frozen=True):
    active: bool


class Ready(Tagged, frozen=True):
    signature: Signature
    mode: str
    reason: str = ""
    revision: str | None = None
    weight_bytes: int = 0
    shares_threads: bool = False
    takes_lora: bool = False  # its `lora` parameter names adapters
    methods: dict[str, bool] = {}  # what any RPC may call, and whether that needs a drain
    controls: frozenset[str] = frozenset()
    schemas: dict[str, dict[str, Any]] = {}  # of its arguments, as JSON Schema
    makes: str = ""  # image, video, audio or transcript, if it is known to
    ranks: list[tuple[int, int]] = []  # each one's pid and `weight_bytes`
    pins: dict[str, str] = {}  # the commits and fingerprints that this process loaded


class Emit(Tagged, frozen=True):
    id: int
    event: StageEvent
    mark: Mark
    tokens: list[int]  # picked since the last event


class Taken(Tagged, frozen=True):
    """The request has taken this many pieces of its streamed input."""

    id: int
    count: int


class Stepped(Tagged, frozen=True):
    """These requests shared a step, at these times of the machine's `perf_counter`."""

    ids: list[int]
    began: float
    ended: float


class Dropped(Tagged, frozen=True):
    """The request was aborted, or the call had expired: it no longer takes a place.

    With `crowd`, the request ran out of memory among so many, and is to be submitted again. The
    stage cannot restart it, because the first attempt may have changed its copy of the inputs."""

    id: int
    crowd: int = 0


class Done(Tagged, frozen=True):
    id: int
    output: dict[str, Any]
    stats: StageStats
    params: dict[str, Any]  # the values that the stage settled on
    warnings: list[str]


class Reply(Tagged, frozen=True):
    id: int
    value: Any
    changed: bool = False  # the call changed the stage's state, so a new process needs it too


class Fault(Struct, frozen=True):
    kind: Literal["ConfigError", "InvalidRequest", "StageError", "StageDied"]
    message: str
    traceback: str = ""


class Failed(Tagged, frozen=True):
    """Ends the request or the call with this id."""

    id: int
    fault: Fault
    changed: bool = False  # as in Reply


class Died(Tagged, frozen=True):
    """The death sentinel. Before Ready, it carries the load error."""

    fault: Fault


# Both ways.


class Rendezvous(Tagged, frozen=True):
    """Where rank 0 waits for the others."""

    host: str
    port: int


class Release(Tagged, frozen=True):
    """These shared-memory segments go back to the side that made them."""

    segments: list[int]


Message = (
    Load | Submit | Share | InputChunks | Credit | Abort | Call | Step | Threads | Shutdown
    | Hello | Downloading | Ready | Emit | Taken | Stepped | Dropped | Done | Reply | Failed | Died
    | Rendezvous | Release
)  # fmt: skip
