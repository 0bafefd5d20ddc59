"""The base classes of every stage type's options: `StageOptions` and `ModelOptions`."""

import inspect
import os
import re
from collections.abc import Collection, Hashable, Mapping
from functools import partial
from importlib.resources import files
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from msgspec import Meta, Struct, structs

from ...transport.errors import ConfigError, InvalidRequest, a_stage, unknown
from ...transport.messages import Signature
from ...transport.values.copying import MAX_VALUE_BYTES
from ..callables import Code, name_of
from ..pickles import SOURCE
from .edges import Condition, Edge
from .launch import LauncherName, Resources, Site
from .outputs import MediaOutput

MAX_SEED = 2**63 - 1
MAX_REPLICAS = 256
HEARTBEAT_S = 10
STEP_TIMEOUT_S = 3600
TOY_PAINTER = "omnistage:painter"  # The model that is installed with the package.
HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
WEIGHT_FILES = (".safetensors", ".ckpt", ".gguf", ".pt", ".pth", ".bin")
_USE = ("inputs", "when", "unless", "defaults", "optional", "speculative", "reuse")

Count = Annotated[int, Meta(ge=1, le=2**31)]
Seconds = Annotated[float, Meta(gt=0, le=1e8)]
Seed = Annotated[int, Meta(ge=0, le=MAX_SEED)]
Size = Annotated[int, Meta(ge=1)] | str
Index = Annotated[int, Meta(ge=0)]
Scale = Annotated[float, Meta(ge=-1000, le=1000)]


class Placement(Struct, frozen=True, forbid_unknown_fields=True):
    """The options in which one replica differs from the others."""

    devices: Index | list[Index] | None = None
    """Overrides the stage's `devices`."""
    device: str | Index | None = None
    """Overrides a model stage's `device`."""
    env: dict[str, str | int | float] = {}
    """Variables to set over the stage's `env`."""


class StageOptions(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True, tag_field="type"):
    """The options of every stage, and the base class of every stage type.

    A subclass's fields are its config keys. Its class variables declare what the stage takes and
    makes. The orchestrator, the server and the CLI read those declarations and never the type's
    name, so a plugin's type is treated like a built-in one. What is known only once the model has
    loaded, such as each argument's schema, is declared in the engine's `Ready`.
    """

    # The struct that the engine's output fields fill. See `makes_text` and `makes_media`.
    output_type: ClassVar[type[Struct]]
    # The engine's class, which a worker calls with (options, threads). It is written as
    # package.module:name, or as ./file.py:name relative to the file of the options class.
    engine: ClassVar[str]
    # Its process keeps freed memory for the next forward, as that of a media generator does.
    keeps_heap: ClassVar[bool] = False
    # The stage is given a seed that derives from the request's.
    seeded: ClassVar[bool] = False
    # An unseeded stage with an argument `seed` gets the `seed` field of an OpenAI route in it.
    takes_route_seed: ClassVar[bool] = False
    # The output fields that its TextDelta and Chunk events add up to, for streaming edges to read.
    streams_text: ClassVar[str | None] = "text"
    streams_chunks: ClassVar[str | None] = None
    # The stage pauses a request while the caller leaves its events unread.
    waits_for_caller: ClassVar[bool] = False
    # The engine can read a streamed input from an Inlet.
    takes_streams: ClassVar[bool] = False
    # `check_values`, `batch_hint` and `output` accept a ValueReference in place of a large value.
    takes_references: ClassVar[bool] = False
    # The engine may open a string argument as a path, a URL or an import. The server then refuses
    # strings that look like one.
    opens_paths: ClassVar[bool] = True
    # Arguments that go unchecked to another service. The server refuses them unless they are in
    # `serve.allow_paths_in`.
    forwarded_arguments: ClassVar[tuple[str, ...]] = ()
    # Options that may name the user's code as `source:name`. `run --resume` notices edits to it.
    code_options: ClassVar[tuple[str, ...]] = ()

    inputs: dict[str, str | list[str] | Edge] | None = None
    """Maps each argument's name to a [source](pipelines.md#inputs), a list of sources or an edge.
    `{}` gives it none. Default: all the request's."""
    when: str | Condition | None = None
    """The stage runs only if this holds. A bare source holds if it exists, and is not empty, false
    or 0."""
    unless: str | Condition | None = None
    """The stage is skipped if this holds."""
    defaults: dict[str, Any] = {}
    """Parameters that a request may override."""
    optional: bool = False
    """A request's failure here becomes a warning, and the stage has no output."""
    replicas: Annotated[int, Meta(ge=1, le=MAX_REPLICAS)] = 1
    """Copies of the stage. Default: `1`, or the length of `per_replica` or `address`."""
    per_replica: Annotated[list[Placement], Meta(max_length=MAX_REPLICAS)] = []
    """What differs among the replicas. With more replicas than entries, the list repeats."""
    devices: Index | list[Index] | None = None
    """The GPUs that its processes see, counted within the parent's `CUDA_VISIBLE_DEVICES`.
    Default: all."""
    max_batch_size: Count = 16
    """Requests that a replica works on at once."""
    env: dict[str, str | int | float] = {}
    """Environment variables of its processes."""
    threads: Annotated[int, Meta(ge=1, le=4096)] | None = None
    """A fixed number of [CPU threads](pipelines.md#threads) for each rank.
    Default: the busy stages share the cores."""
    init_timeout: Seconds = 600
    """Seconds to load and warm up. A hub download stops the clock, and its end restarts it."""
    step_timeout: Seconds | None = STEP_TIMEOUT_S
    """Seconds for one step, or one `await`ed call, beyond which the process is ended. It uses
    SIGALRM. `null` sets no limit, and an inline stage has none."""
    stall_timeout: Seconds = 60
    """Seconds that a request which is [paused for its reader](failures.md#back-pressure) may keep
    others waiting."""
    idle_timeout: Seconds | None = None
    """Seconds without work after which a model stage [frees its weights](control.md#idle-stages).
    The next request wakes it. Default: never."""
    retries: Annotated[int, Meta(ge=0)] = 2
    """Times a request is [run again](failures.md#retries) after its replica died. Use 0 for side
    effects."""
    speculative: bool | None = None
    """In live audio, the stage may [start on a pause](sessions.md#using-the-wait), and be aborted
    if the user speaks on. Default: true for a local model, and for a stage that transcribes or
    speaks, unless it has `retries: 0`."""
    reuse: bool | None = None
    """The pipeline's [`result_cache`](result-cache.md) may answer for this stage. Default: true for
    a model stage, else false."""
    heartbeat_timeout: Annotated[float, Meta(ge=0.1, le=1e6)] = HEARTBEAT_S
    """Seconds that a process may be frozen. Raise it to attach a native debugger."""
    max_restarts: Annotated[int, Meta(ge=0)] = 5
    """[Restarts](failures.md#restarts) in a row before a replica is given up."""
    restart_backoff: Annotated[float, Meta(ge=0, le=3600)] = 0.5
    """Seconds before the second restart in a row; it doubles for each after."""
    max_payload: Size = MAX_VALUE_BYTES
    """The largest message to or from the stage; at least `64KiB`. Default: `4GiB`."""
    inline: bool = False
    """Run on a thread of your process, [for a debugger](stages.md#inline-stages)."""
    worker_extension: Code | None = None
    """A class with [your own RPC methods](stages.md#your-own-methods-on-a-stage), as
    `./file.py:Name` or `package.module:Name`."""
    address: str | Annotated[list[str], Meta(min_length=1, max_length=MAX_REPLICAS)] | None = None
    """`tcp://HOST:PORT` of a stage that [runs by itself](deployment.md#attached-stages), or a list
    with one for each replica."""
    key_file: str | None = None
    """A file with the key for `address`, of 32 characters or more. Default: the key in
    `$OMNISTAGE_STAGE_KEY`, or on loopback one that is generated for this user."""
    launcher: LauncherName | None = None
    """`ray` has [Ray](deployment.md#ray) place this stage. Default: the pipeline's."""
    resources: Resources | None = None
    """What Ray reserves for each rank."""
    connect_timeout: Seconds | None = None
    """Seconds for an attached stage to answer, or for Ray to find room. Loading comes after, and
    has `init_timeout`. Default: `30`."""

    @property
    def makes_text(self) -> bool:
        """Whether the stage is a language model: its output has a `text`, which it streams."""
        return self.streams_text == "text" and "text" in self.output_type.__struct_fields__

    @property
    def makes_media(self) -> bool:
        """Whether the stage generates images, video or audio from a description."""
        return issubclass(self.output_type, MediaOutput)

    @property
    def run_site(self) -> Site:
        """The options that say on which machine the stage runs."""
        return Site(**{n: getattr(self, n) for n in Site.__struct_fields__ if self.is_ours(n)})

    @classmethod
    def is_ours(cls, option: str) -> bool:
        """Whether an option has its usual meaning. A subclass may declare the name for itself."""
        kinds = cls.__mro__[: cls.__mro__.index(StageOptions)]
        return not any(option in inspect.get_annotations(kind) for kind in kinds)

    @property
    def rank_count(self) -> int:
        """The number of processes in one replica."""
        return 1

    @property
    def reusable(self) -> bool:
        """Whether a result cache may answer for the stage."""
        default = isinstance(self, ModelOptions)
        return self.reuse if self.reuse is not None and self.is_ours("reuse") else default

    @property
    def callees(self) -> list[str]:
        """The stages that this one may call."""
        return []

    @property
    def call_limit(self) -> int:
        """The most calls that it may make in one run."""
        return 0

    @property
    def type(self) -> str:
        return str(self.__struct_config__.tag)

    @property
    def subject(self) -> str:
        """What the stage runs, such as its model or its function."""
        return self.engine

    @property
    def edges(self) -> dict[str, Edge]:
        """`inputs`, each in its long form."""
        given = (self.inputs or {}).items()
        return {name: each if isinstance(each, Edge) else Edge(each) for name, each in given}

    @property
    def conditions(self) -> dict[str, Condition]:
        """`when` and `unless`, if they are set, in their long form."""
        given = {"when": self.when, "unless": self.unless}.items()
        return {k: Condition(c) if isinstance(c, str) else c for k, c in given if c is not None}

    def resolved(self, folder: Path) -> Self:
        """Check the options, and return a copy in which paths are absolute and sizes are bytes.

        Relative paths count from `folder`. A ConfigError's message starts with the option's name.
        """
        for number, placement in enumerate(self.per_replica):
            if placement.device is not None and not isinstance(self, ModelOptions):
                raise ConfigError(f"per_replica[{number}].device: is for models; use `devices`")
        for options in map(self.of_replica, range(len(self.per_replica) or 1)):
            for name, value in options.env.items():
                if not name or "=" in name or "\0" in f"{name}{value}":
                    raise ConfigError(f"env: {name!r} cannot be set in an environment")
            needs_process = {
                "env": bool(options.env),
                "devices": options.devices is not None,
                "step_timeout": options.step_timeout not in (None, STEP_TIMEOUT_S),
                "heartbeat_timeout": options.heartbeat_timeout != HEARTBEAT_S,
            }
            for name, given in needs_process.items():
                if given and self.inline:
                    raise ConfigError(f"{name}: needs a process of its own, not `inline: true`")
            options._check_devices()
        if (
            self.idle_timeout
            and self.is_ours("idle_timeout")
            and not isinstance(self, ModelOptions)
        ):
            raise ConfigError(f"idle_timeout: {a_stage(self.type)} has no weights to free")
        if (limit := size_in_bytes("max_payload", self.max_payload)) < 2**16:
            raise ConfigError("max_payload: expected at least 64KiB")
        locate = partial(located_code, folder=folder)
        changes: dict[str, Any] = {k: c.resolved(k, locate) for k, c in self.conditions.items()}
        changes |= (site := self.run_site).resolved(folder, self.replicas, self.inline)
        if (resources := site.resources) and resources.memory is not None:
            memory = size_in_bytes("resources.memory", resources.memory)
            changes["resources"] = structs.replace(resources, memory=memory)
        if site.address:  # Its code and files are on another machine.
            locate = partial(located_code, folder=None)
            for name in ("worker_extension", *self.code_options):
                if SOURCE.match(str(getattr(self, name))):
                    locate(name, getattr(self, name))
        elif self.worker_extension is not None:
            changes["worker_extension"] = locate("worker_extension", self.worker_extension)
        if self.inputs:
            changes["inputs"] = {
                name: each.resolved(f"inputs.{name}", locate) if isinstance(each, Edge) else each
                for name, each in self.inputs.items()
            }
        return structs.replace(self, max_payload=limit, **changes)

    def _check_devices(self) -> None:
        device = self.device if isinstance(self, ModelOptions) else None
        numbered = isinstance(device, int) or ":" in str(device)
        if self.run_site.launcher == "ray" and (numbered or self.devices is not None):
            option = "device" if numbered else "devices"
            raise ConfigError(f"{option}: Ray picks the devices; say how many in `resources.gpus`")
        if (ranks := self.rank_count) == 1:
            return
        if self.inline:
            raise ConfigError("parallel: needs processes of its own, not `inline: true`")
        if numbered:
            raise ConfigError(f"device: names one for {ranks} ranks; list theirs in `devices`")
        if self.devices is not None:
            listed = [self.devices] if isinstance(self.devices, int) else self.devices
            if not len(listed) == len(set(listed)) == ranks:
                raise ConfigError(f"devices: `parallel` makes {ranks} ranks, and each needs one")

    def of_replica(self, index: int) -> Self:
        """Return the options of one replica, with its entry of `per_replica` applied."""
        if not self.per_replica:
            return self
        own = self.per_replica[index % len(self.per_replica)]
        changes = {name: value for name, value in structs.asdict(own).items() if value is not None}
        return structs.replace(self, **changes | {"env": self.env | own.env})

    def of_process(self) -> dict[str, Any]:
        """Return the options that the stage's processes and its queue depend on.

        The others say how a pipeline uses the stage. Of its edges, only transforms run there."""
        own = {
            k: v for k, v in structs.asdict(self).items() if k not in _USE or not self.is_ours(k)
        }
        transforms = {name: edge.transform for name, edge in self.edges.items() if edge.transform}
        return own | {"type": name_of(type(self)), "inputs": transforms}

    def engine_source(self) -> str:
        """Return `engine`, with a file's path made absolute."""
        return located_code("engine", self.engine, Path(inspect.getfile(type(self))).parent)

    def batch_hint(self, inputs: Mapping[str, Any], params: Mapping[str, Any]) -> Hashable:
        """Guess the batch key, so that requests which can share steps go to the same replica."""
        return None

    def signature(self) -> Signature | None:
        """Return the arguments that the stage takes, if they are known before it loads."""
        return None

    def check_values(self, arguments: Mapping[str, Any], signature: Signature | None) -> None:
        """Raise InvalidRequest for a value that the stage would refuse."""

    def is_parameter(self, name: str, signature: Signature) -> bool:
        """Return whether a keyword of a function's call is a parameter, and not an input."""
        return name in ("seed", "lora") or (self.inputs is not None and name not in self.inputs)

    def check_present(self, names: Collection[str], signature: Signature) -> None:
        """Raise InvalidRequest if the stage cannot run on these arguments alone."""
        if missing := signature.required.difference(names):
            raise InvalidRequest(f"missing {', '.join(map(repr, sorted(missing)))}")

    def output(self, fields: dict[str, Any]) -> Any:
        """Build the caller's output from the fields that the engine gave."""
        return self.output_type(**fields)


class ModelOptions(StageOptions, frozen=True, kw_only=True):
    """The options of every stage that loads a model."""

    seeded: ClassVar[bool] = True
    takes_files: ClassVar[tuple[str, ...]] = ()  # The suffixes of files that `model` may be.

    model: str
    """A hub id or a folder. A diffusion stage also takes a [single file](loading.md#single-files)
    or `omnistage:painter`, the quick start's toy. A text stage takes a
    [GGUF file](text.md#quantization)."""
    revision: str | None = None
    """A hub model's branch, tag or commit. Default: `main`."""
    trust_remote_code: bool | None = None
    """Run the Python code that comes with the model. Default: `false`."""
    device: str | Index | None = None
    """Such as `cpu`, `cuda:1` or `1`. An index counts within `devices`, or else
    `CUDA_VISIBLE_DEVICES`. Default: torch's accelerator, else the CPU."""
    dtype: Literal["float32", "float16", "bfloat16"] | None = None
    """The precision to load the weights in. Default: `float32` on a CPU, else the checkpoint's."""
    load_kwargs: dict[str, Any] = {}
    """Anything else for `from_pretrained`."""
    lora_path: str | None = None
    """An [adapter](control.md#lora) from the start, pinned and named `default`. It serves requests
    that have no `lora`; `lora: {}` turns it off."""
    lora_scale: Scale | None = None
    """The scale of `lora_path` for those requests. Default: `1`."""
    partial_loras: bool = False
    """Load an adapter even if some of its keys match no layer of the model."""
    max_cpu_loras: Count = 8
    """Adapters that a replica keeps loaded, on the model's device."""
    standby: bool = True
    """Keep [a process ready](failures.md#standby-processes) to replace one that dies. `false` saves
    its memory."""

    @property
    def subject(self) -> str:
        return self.model

    def refuse_adapters(self) -> None:
        """Raise if an option for adapters is set, for a stage type that takes none."""
        unset = ModelOptions(model=self.model)
        for name in ("lora_path", "lora_scale", "partial_loras", "max_cpu_loras"):
            if getattr(self, name) != getattr(unset, name):
                raise ConfigError(f"{name}: {a_stage(self.type)} takes no adapters")

    @property
    def lora_refusal(self) -> str:
        """Why the stage cannot take adapters. It is empty if the stage can."""
        return ""

    def resolved(self, folder: Path) -> Self:
        if self.lora_path and self.lora_refusal:
            raise ConfigError(f"lora_path: {self.lora_refusal}")
        device = r"(cpu|cuda|mps|xpu|hpu|npu|mtia)(:\d+)?"
        for asked in (self.device, *(placement.device for placement in self.per_replica)):
            if isinstance(asked, str) and not re.fullmatch(device, asked):
                raise ConfigError(f"device: {unknown('device', asked, ['cpu', 'cuda', 'mps'])}")
        check_no_dtype("load_kwargs", self.load_kwargs)
        self.check_given_once("revision", "trust_remote_code")
        model = located_model("model", self.model, folder, self.takes_files)
        if self.revision is not None and os.path.isabs(model):
            raise ConfigError(f"revision: is for a hub id, and the model is {model}")
        lora = self.lora_path
        if lora is not None:
            lora = located_model("lora_path", lora, folder, WEIGHT_FILES)
        elif self.lora_scale is not None:
            raise ConfigError("lora_scale: has no effect without `lora_path`")
        return structs.replace(super().resolved(folder), model=model, lora_path=lora)

    def check_given_once(self, *names: str) -> None:
        """Refuse an option that `load_kwargs` sets as well."""
        for name in names:
            if getattr(self, name) is not None and name in self.load_kwargs:
                raise ConfigError(f"{name}: `load_kwargs.{name}` is given too; keep one")


def check_no_dtype(option: str, load_kwargs: Mapping[str, Any]) -> None:
    if own := {"dtype", "torch_dtype"}.intersection(load_kwargs):
        raise ConfigError(f"{option}.{own.pop()}: use the `dtype` option instead")


def located_model(option: str, model: str, folder: Path, suffixes: tuple[str, ...]) -> str:
    """Return the absolute path of a local model, or else its hub id."""
    path = folder / os.path.expanduser(model)
    if model == TOY_PAINTER:
        path = Path(str(files("omnistage.stage_configs"))) / "painter"
    if model and os.path.isdir(path):
        return str(path.resolve())
    if model.endswith(suffixes) and os.path.isfile(path):
        # Loaders go by the suffix, which the target of a link in the hub's cache lacks.
        return str(path.parent.resolve() / path.name)
    if not HUB_ID.fullmatch(model) or model.endswith(".safetensors"):
        wanted = "a folder or a file of weights" if suffixes else "a folder"
        raise ConfigError(f"{option}: {model!r} is not a hub id, and {path} is not {wanted}")
    return model


def located_code(option: str, call: Code, folder: Path | None) -> str:
    """Check a `source:name`, and make its file absolute. Without a `folder`, the file is remote."""
    source, _, name = (call := str(call)).rpartition(":")
    if SOURCE.fullmatch(source):
        if folder is None:
            raise ConfigError(f"{option}: an attached stage runs only the code on its own machine")
        return call
    dotted = name if source.endswith(".py") else f"{source}.{name}"
    if not all(word.isidentifier() for word in dotted.split(".")):
        raise ConfigError(f"{option}: {call!r} is not ./file.py:name or package.module:name")
    if not source.endswith(".py") or folder is None:
        return call
    path = folder / os.path.expanduser(source)
    if not os.path.isfile(path):
        raise ConfigError(f"{option}: there is no file {path}")
    return f"{path.resolve()}:{name}"


def size_in_bytes(option: str, size: Size) -> int:
    if isinstance(size, int):
        return size
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?([kmgt])(i?)b?", size.strip().lower())
    if match is None or not float(match[1]):
        raise ConfigError(f"{option}: {size!r} is not a size such as 512MB or 2GiB")
    return int(float(match[1]) * (1024 if match[3] else 1000) ** ("kmgt".index(match[2]) + 1))


def check_names(names: Collection[str], signature: Signature) -> None:
    """Raise InvalidRequest for the first name that the stage does not take."""
    if not signature.takes_any and not signature.names.issuperset(names):
        stray = next(name for name in names if name not in signature.names)
        raise InvalidRequest(unknown("argument", stray, signature.names))
