"""Finds the class, config and source of each of a pipeline's components, without its weights."""

import json
import os
from dataclasses import dataclass, field
from difflib import get_close_matches
from pathlib import Path
from typing import Any, get_args

import diffusers
import transformers
from diffusers import pipelines
from diffusers.pipelines.pipeline_loading_utils import get_class_obj_and_candidates
from huggingface_hub import snapshot_download

from ....stages.callables import find
from ....stages.types.diffusion_loading import Component, LoadingOptions
from ....transport.errors import ConfigError, unknown
from ...checkpoints.pins import pinned

HUB_KEYS = ("cache_dir", "local_files_only", "token", "revision")
_NOT_WEIGHTS = ["*.json", "*.txt", "*.model", "*.tiktoken", "*.jinja", "*.py"]


@dataclass
class ComponentSpec:
    """A component that is not loaded yet. `model` is empty if the pipeline loads it by itself."""

    kind: Any
    folder: Path | None  # Where its config is. With None, diffusers infers it from a single file.
    model: str = ""
    subfolder: str = ""
    load_kwargs: dict[str, Any] = field(default_factory=dict)

    @property
    def is_model(self) -> bool:
        return issubclass(self.kind, diffusers.ModelMixin | transformers.PreTrainedModel)

    @property
    def is_file(self) -> bool:
        return os.path.isfile(self.model)

    def load(self, **defaults: Any) -> Any:
        """Load it from `model`. The user's `load_kwargs` take precedence over `defaults`."""
        kwargs = defaults | self.load_kwargs
        if self.is_file:
            kwargs["config"] = self.folder and str(self.folder)
            return self.kind.from_single_file(self.model, **kwargs)
        kwargs = pinned(self.model, kwargs)
        return self.kind.from_pretrained(self.model, subfolder=self.subfolder, **kwargs)


@dataclass
class Checkpoint:
    """The folder or hub repository that has a pipeline's own components, or their configs."""

    model: str
    folder: Path  # The local folder with its model_index.json.
    load_kwargs: dict[str, Any]
    modules: dict[str, Any]  # The user's files that were imported, so that each runs only once.

    def components(self, kind: Any, options: LoadingOptions) -> dict[str, ComponentSpec]:
        """Return the components of a `kind` pipeline, with `options.components` applied."""
        names, _ = kind._get_signature_keys(kind)
        specs: dict[str, ComponentSpec] = {}
        for name in options.components:
            if name not in names:
                raise ConfigError(
                    f"components.{name}: for {kind.__name__}, {unknown('component', name, names)} "
                    "(another `pipeline_class` may take it)"
                )
        for name in names:
            if name in options.components or name in self.load_kwargs:
                sources = options.sources_of(name)
                specs |= {key: self.given(name, given) for key, given in sources if given}
            elif listed := self._listed(name, self.folder):
                specs[name] = listed
            elif options.pipeline_class and name not in kind._optional_components:
                raise ConfigError(
                    f"components: {kind.__name__} needs {name!r}, which {self.model} lacks"
                )
        return specs

    def _listed(self, name: str, root: Path) -> ComponentSpec | None:
        """Return the component that the model_index.json in `root` has under this name."""
        library, class_name = read_config(root, "model_index.json").get(name) or (None, None)
        if library is None:
            return None
        trusted = self.load_kwargs.get("trust_remote_code", False)
        kind, _ = get_class_obj_and_candidates(
            library,
            class_name,
            {},
            pipelines,
            hasattr(pipelines, library),
            name,
            str(root),
            trusted,
        )
        return ComponentSpec(kind, root / name if (root / name).is_dir() else root)

    def given(self, name: str, given: Component, usual: Any = None) -> ComponentSpec:
        """Resolve an entry of the stage's `components`. `usual` is the pipeline's class for it."""
        model = given.model or self.model
        kwargs = hub_kwargs(self.load_kwargs)
        own_root = config_folder(self.model, kwargs)
        if given.model is not None:  # The stage's revision is of another repository.
            kwargs.pop("revision", None)
        kwargs |= given.load_kwargs
        is_file = os.path.isfile(model)
        config_source = kwargs.get("config") if is_file else model
        root = config_folder(config_source, kwargs) if config_source else own_root
        subfolder = given.subfolder or (name if (root / name).is_dir() else "")
        if not (root / subfolder).is_dir():
            raise ConfigError(f"components.{name}.subfolder: there is no {subfolder!r} in {root}")
        folder = root / subfolder if config_source or subfolder else None

        config = read_config(folder) or read_config(folder, "scheduler_config.json")
        option = f"components.{name}.class"
        if given.kind or hasattr(diffusers, config.get("_class_name", "")):
            kind = find_class(option, given.kind or config["_class_name"], self.modules)
        elif usual:
            kind = usual
        # A pipeline often takes only the encoder of the architecture in a text model's config.
        elif listed := self._listed(name, root) or self._listed(name, own_root):
            kind = listed.kind
        elif config.get("architectures"):
            kind = find_class(option, config["architectures"][0], self.modules)
        else:
            raise ConfigError(f"{option}: is needed, as no config names the class of {model}")
        method = "from_single_file" if is_file else "from_pretrained"
        if not hasattr(kind, method):
            raise ConfigError(f"{option}: {kind.__name__} has no {method} to load {model} with")

        spec = ComponentSpec(kind, folder, model, subfolder, load_kwargs=kwargs)
        if given.dtype and not spec.is_model:
            raise ConfigError(f"components.{name}.dtype: {kind.__name__} has no weights")
        if spec.is_model and given.model is None:
            for key in filter(self.load_kwargs.get, ("variant", "trust_remote_code")):
                spec.load_kwargs.setdefault(key, self.load_kwargs[key])
        return spec


def hub_kwargs(kwargs: dict[str, Any]) -> dict[str, Any]:
    """Return those of a loader's arguments that locate files on the hub."""
    return {key: value for key, value in kwargs.items() if key in HUB_KEYS}


def config_folder(model: str, kwargs: dict[str, Any]) -> Path:
    """Return a local folder with the model's configs and tokenizers. No weights are downloaded."""
    if os.path.isdir(model):
        return Path(model)
    hub = hub_kwargs(pinned(model, kwargs))
    return Path(snapshot_download(model, allow_patterns=_NOT_WEIGHTS, **hub))


def read_config(folder: Path | None, name: str = "config.json") -> dict[str, Any]:
    """Return a JSON file's content, or an empty dict if there is no such file."""
    return json.loads((folder / name).read_bytes()) if folder and (folder / name).exists() else {}


def find_class(option: str, name: str, modules: dict[str, Any], parent: Any = object) -> Any:
    """Return a class of diffusers or transformers, or the user's own `source:Class`."""
    if ":" in name:
        found = find(option, name, modules)
    elif (found := getattr(diffusers, name, None) or getattr(transformers, name, None)) is None:
        known = {each.lower(): each for each in (*dir(diffusers), *dir(transformers))}
        nearest = get_close_matches(name[:200].lower(), known, n=1)
        hint = f"; did you mean {known[nearest[0]]!r}?" if nearest else ""
        raise ConfigError(f"{option}: unknown class {name!r}{hint}")
    if not (isinstance(found, type) and issubclass(found, parent)):
        wanted = (
            "a class" if parent is object else f"a {(get_args(parent) or [parent])[0].__name__}"
        )
        raise ConfigError(f"{option}: {name} is not {wanted}")
    return found
