"""The diffusion stage's options for loading: components, scheduler, quantization and the VAE."""

import os
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from msgspec import Meta, Struct, field, structs

from ...transport.errors import ConfigError, unknown
from ..options.common import WEIGHT_FILES, ModelOptions, check_no_dtype, located_code, located_model
from ..options.quantization import TORCHAO_SHORTHANDS as SHORTHANDS

BACKENDS = ("torchao", "bitsandbytes", "gguf", "modelopt")
# The argument by which each of diffusers' loaders takes a hub id or a path.
SOURCE_KEYS = {
    "ip_adapter": "pretrained_model_name_or_path_or_dict",
    "textual_inversion": "pretrained_model_name_or_path",
}
_FILES = (".safetensors", ".bin", ".pt")


class Component(Struct, frozen=True, forbid_unknown_fields=True):
    """Where one component of the pipeline is loaded from."""

    model: str | None = None
    """A hub id, a folder, or a single file of a diffusers model. Default: the stage's."""
    subfolder: str | None = None
    """Its folder within `model`. Default: the component's name, if there is such a folder."""
    kind: str | None = field(default=None, name="class")
    """A class of diffusers or transformers, or your own. Default: from its config, else the
    pipeline's."""
    dtype: Literal["float32", "float16", "bfloat16"] | None = None
    """The precision of its weights, as in `vae: {dtype: float32}` for Wan. Default: the stage's."""
    load_kwargs: dict[str, Any] = {}
    """Arguments for its `from_pretrained` or `from_single_file`, such as `revision`, `variant` or
    `config`."""

    def resolved(self, option: str, folder: Path) -> Self:
        check_no_dtype(f"{option}.load_kwargs", self.load_kwargs)
        model = self.model
        return structs.replace(
            self,
            model=None
            if model is None
            else located_model(f"{option}.model", model, folder, WEIGHT_FILES),
            kind=_located_class(f"{option}.class", self.kind, folder),
            load_kwargs=_located_config(f"{option}.load_kwargs", self.load_kwargs, folder),
        )


class LoadingOptions(ModelOptions, frozen=True, kw_only=True):
    """The fields of `DiffusionOptions` that say how the pipeline is loaded."""

    takes_files: ClassVar = WEIGHT_FILES

    variant: str | None = None
    """The weight files to read, such as `fp16`."""
    load_format: Literal["dummy"] | None = None
    """`dummy` makes [random weights](loading.md#dummy-weights), and downloads none."""
    parallel_loading: bool = False
    """Read the shards of a diffusers component on up to 8 threads. transformers uses up to 4
    without it."""
    pipeline_class: str | None = None
    """A diffusers class, `./file.py:Class` or `package.module:Class`. Default: that in
    `model_index.json`."""
    components: dict[str, Component | Annotated[list[Component], Meta(min_length=1)] | None] = {}
    """Replaces or adds [components](loading.md#components) by name; `null` drops one, and a list
    gives several ControlNets."""
    ip_adapter: dict[str, Any] | list[dict[str, Any]] | None = None
    """The keyword arguments of diffusers' `load_ip_adapter`, or a list of them for
    [several adapters](diffusion.md#ip-adapter)."""
    textual_inversion: dict[str, Any] | list[dict[str, Any]] | None = None
    """The keyword arguments of diffusers' `load_textual_inversion`, or a list of them for
    [several embeddings](diffusion.md#textual-inversion)."""
    scheduler: str | None = None
    """A scheduler class, named in the same way as `pipeline_class`. It is built from the config of
    the model's own scheduler. Default: the model's."""
    scheduler_config: dict[str, Any] = {}
    """Changes to the scheduler's config, as in `{use_karras_sigmas: true}`."""
    flow_shift: Annotated[float, Meta(gt=0, le=1e6)] | None = None
    """The scheduler's `shift` or `flow_shift`. A model with dynamic shifting also needs
    `scheduler_config: {use_dynamic_shifting: false}`. Default: the model's."""
    boundary_ratio: Annotated[float, Meta(ge=0, le=1)] | None = None
    """The fraction of the timestep range below which a second transformer takes over, as in Wan
    2.2. Default: the model's."""
    quantization: dict[str, str | dict[str, Any]] = {}
    """Maps a component's name to `int8`, `fp8`, or a mapping with a `backend` and
    [its settings](loading.md#quantization)."""
    vae_slicing: bool = False
    """Decode a batch one item at a time."""
    vae_tiling: bool | dict[str, int | float] = False
    """Decode a picture that is larger than one tile in overlapping tiles; the pixels change
    slightly. A mapping gives the arguments of the VAE's `enable_tiling`, such as Wan's
    `tile_sample_min_height`."""

    def resolved(self, folder: Path) -> Self:
        self.check_given_once("variant", "boundary_ratio")
        if self.pipeline_class and "custom_pipeline" in self.load_kwargs:
            raise ConfigError(
                "pipeline_class: `load_kwargs.custom_pipeline` is given too; keep one"
            )
        for name in self.components.keys() & self.load_kwargs.keys():
            raise ConfigError(f"components.{name}: `load_kwargs.{name}` is given too; keep one")
        if self.flow_shift and (both := self.scheduler_config.keys() & {"shift", "flow_shift"}):
            raise ConfigError(f"flow_shift: `scheduler_config.{both.pop()}` is given too; keep one")
        options = structs.replace(
            super().resolved(folder),
            load_kwargs=_located_config("load_kwargs", self.load_kwargs, folder),
            pipeline_class=_located_class("pipeline_class", self.pipeline_class, folder),
            scheduler=_located_class("scheduler", self.scheduler, folder),
            components={
                name: _resolved(f"components.{name}", given, folder)
                for name, given in self.components.items()
            },
            **{option: self._located_addons(option, folder) for option in SOURCE_KEYS},
        )
        options._check_format()
        for name in options.quantization:
            options._check_quantization(name)
        return options

    def sources_of(self, name: str) -> list[tuple[str, Component | None]]:
        """Return what `components` gives for a name. A list's entries have keys like `name.0`."""
        if isinstance(given := self.components.get(name), list):
            return [(f"{name}.{index}", each) for index, each in enumerate(given)]
        return [(name, given)] if name in self.components else []

    @property
    def sources(self) -> dict[str, Component | None]:
        """All entries of `components`, by their keys in `sources_of`."""
        return {key: given for name in self.components for key, given in self.sources_of(name)}

    def addons(self, option: str) -> list[dict[str, Any]]:
        """Return the entries of `ip_adapter` or `textual_inversion`."""
        given = getattr(self, option)
        return [given] if isinstance(given, dict) else given or []

    def _located_addons(self, option: str, folder: Path) -> list[dict[str, Any]] | None:
        key, located = SOURCE_KEYS[option], []
        for given in self.addons(option):
            if not isinstance(source := given.get(key), str):
                raise ConfigError(f"{option}.{key}: is needed, and names one hub id or path")
            located.append(given | {key: located_model(f"{option}.{key}", source, folder, _FILES)})
        return located or None

    def quantization_of(self, name: str) -> tuple[Any, dict[str, Any]]:
        """Return a component's quantization backend or None, and that backend's own config."""
        given = self.quantization.get(name)
        if given is None:
            return "gguf" if self._file_of(name).endswith(".gguf") else None, {}
        if isinstance(given, str):
            return "torchao", {"quant_type": SHORTHANDS[given]}
        return given.get("backend"), {key: given[key] for key in given if key != "backend"}

    def _file_of(self, name: str) -> str:
        """Return the single file that a component is loaded from, or "" if there is none."""
        given = self.sources.get(name)
        return given.model if given and given.model and os.path.isfile(given.model) else ""

    def _check_format(self) -> None:
        """Refuse the options that cannot apply to a single file or to dummy weights."""
        from_file, dummy = os.path.isfile(self.model), self.load_format == "dummy"
        if from_file and self.model.endswith(".gguf"):
            raise ConfigError("model: a GGUF file holds one component; name it in `components`")
        if dummy and (from_file or any(map(self._file_of, self.sources))):
            raise ConfigError("load_format: dummy needs configs, which a single file does not have")
        for option, given in (
            ("variant", self.variant or self.load_kwargs.get("variant")),
            ("parallel_loading", self.parallel_loading),
            ("load_kwargs.device_map", self.load_kwargs.get("device_map")),
        ):
            if given and (dummy or from_file):
                source = "`load_format: dummy`" if dummy else "a single file"
                raise ConfigError(f"{option}: has no effect with {source}")
        if self.parallel_loading and self.load_kwargs.get("low_cpu_mem_usage") is False:
            raise ConfigError("parallel_loading: diffusers needs `low_cpu_mem_usage` for it")

    def _check_quantization(self, name: str) -> None:
        option, given = f"quantization.{name}", self.quantization[name]
        if isinstance(given, str) and given not in SHORTHANDS:
            raise ConfigError(f"{option}: {unknown('quantization', given, SHORTHANDS)}")
        backend, settings = self.quantization_of(name)
        if backend not in BACKENDS:
            raise ConfigError(f"{option}.backend: {unknown('back end', backend, BACKENDS)}")
        if backend in ("torchao", "modelopt") and not isinstance(settings.get("quant_type"), str):
            raise ConfigError(f"{option}: {backend} needs the name of a `quant_type`")
        if backend == "gguf" and not self._file_of(name).endswith(".gguf"):
            raise ConfigError(f"{option}: gguf only reads; give `components.{name}` a .gguf file")
        if backend != "gguf" and self._file_of(name).endswith(".gguf"):
            raise ConfigError(f"{option}: a GGUF file is already quantized")
        if backend == "torchao" and self.load_kwargs.get("device_map"):
            raise ConfigError(f"{option}: torchao needs one `device`, not a `device_map`")
        in_the_file = os.path.isfile(self.model) and name not in self.components
        if backend != "torchao" and (self.load_format == "dummy" or in_the_file):
            raise ConfigError(
                f"{option}: only torchao quantizes dummy weights or a whole-model file"
            )


def _resolved(option: str, given: Any, folder: Path) -> Any:
    if isinstance(given, list):
        return [each.resolved(f"{option}.{index}", folder) for index, each in enumerate(given)]
    return given and given.resolved(option, folder)


def _located_class(option: str, name: str | None, folder: Path) -> str | None:
    return name if name is None or name.isidentifier() else located_code(option, name, folder)


def _located_config(option: str, kwargs: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Locate `config`, the folder or hub id that holds the configs for a single file."""
    if not isinstance(config := kwargs.get("config"), str):
        return kwargs
    return kwargs | {"config": located_model(f"{option}.config", config, folder, ())}
