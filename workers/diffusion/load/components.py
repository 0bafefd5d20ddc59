"""Finds the classes and configs of a pipeline's components, and loads one from elsewhere."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers
from diffusers.pipelines.pipeline_loading_utils import get_class_obj_and_candidates
from huggingface_hub import snapshot_download

from ....stages.callables import find
from ....stages.types.diffusion_loading import Component
from ....transport.errors import ConfigError, unknown
from ...checkpoints.pins import pinned

HUB_KEYS = ("cache_dir", "local_files_only", "token", "revision")
_NOT_WEIGHTS = ("*.json", "*.txt", "*.model", "*.tiktoken", "*.jinja", "*.py")


@dataclass
class Part:
    """A component that is not loaded yet."""

    kind: Any
    folder: Path | None  # that of its config. None leaves it to diffusers to infer from a file
    source: Component | None = None  # None for one that the pipeline loads itself

    @property
    def is_model(self) -> bool:
        return issubclass(self.kind, diffusers.ModelMixin | transformers.PreTrainedModel)

    @property
    def file(self) -> str | None:
        model = self.source and self.source.model
        return model if model and os.path.isfile(model) else None


def configs_of(model: str, kwargs: dict[str, Any]) -> Path:
    """A folder with at least the model's configs and tokenizers."""
    if os.path.isdir(model):
        return Path(model)
    hub = {key: value for key, value in pinned(model, kwargs).items() if key in HUB_KEYS}
    return Path(snapshot_download(model, allow_patterns=list(_NOT_WEIGHTS), **hub))


def read_config(folder: Path | None, name: str = "config.json") -> dict[str, Any]:
    return json.loads((folder / name).read_bytes()) if folder and (folder / name).exists() else {}


def find_class(option: str, name: str, modules: dict[str, Any], parent: type = object) -> Any:
    """A class of diffusers or transformers, or the user's own."""
    if ":" in name:
        found = find(option, name, modules)
    elif (found := getattr(diffusers, name, None) or getattr(transformers, name, None)) is None:
        known = {each.lower(): each for each in (*dir(diffusers), *dir(transformers))}
        nearest = unknown("class", name, known).partition("did you mean ")[2].strip("'?")
        hint = f"; did you mean {known[nearest]!r}?" if nearest else ""
        raise ConfigError(f"{option}: unknown class {name!r}{hint}")
    if not (isinstance(found, type) and issubclass(found, parent)):
        wanted = "a class" if parent is object else f"a {parent.__name__}"
        raise ConfigError(f"{option}: {name} is not {wanted}")
    return found


def listed_part(name: str, folder: Path, trusted: bool) -> Part | None:
    """The component that the folder's model_index.json has under this name."""
    library, class_name = read_config(folder, "model_index.json").get(name) or (None, None)
    if library is None:
        return None
    pipelines = diffusers.pipelines
    kind, _ = get_class_obj_and_candidates(
        library, class_name, {}, pipelines, hasattr(pipelines, library), name, str(folder), trusted
    )
    return Part(kind, folder / name if (folder / name).is_dir() else folder)


def given_part(
    name: str, given: Component, home: Component, trusted: bool, modules: dict[str, Any]
) -> Part:
    """`home` is where the pipeline's own components are."""
    assert home.model is not None
    shared = {key: value for key, value in home.load_kwargs.items() if key != "revision"}
    kwargs = (home.load_kwargs if given.model is None else shared) | given.load_kwargs
    model, own = given.model or home.model, configs_of(home.model, home.load_kwargs)
    if not os.path.isfile(model):
        root = configs_of(model, kwargs)
    else:
        root = configs_of(kwargs["config"], kwargs) if "config" in kwargs else own
    subfolder = given.subfolder or (name if (root / name).is_dir() else "")
    folder: Path | None = root / subfolder
    if not (root / subfolder).is_dir():
        raise ConfigError(f"components.{name}.subfolder: there is no {subfolder!r} in {root}")
    if os.path.isfile(model) and "config" not in kwargs and not subfolder:
        folder = None

    config = read_config(folder) or read_config(folder, "scheduler_config.json")
    option = f"components.{name}.class"
    if given.kind or hasattr(diffusers, config.get("_class_name", "")):
        kind = find_class(option, given.kind or config["_class_name"], modules)
    # A pipeline often takes only the encoder of the architecture that a text model's config names.
    elif listed := listed_part(name, root, trusted) or listed_part(name, own, trusted):
        kind = listed.kind
    elif config.get("architectures"):
        kind = find_class(option, config["architectures"][0], modules)
    else:
        raise ConfigError(f"{option}: is needed, as no config names the class of {model}")
    method = "from_single_file" if os.path.isfile(model) else "from_pretrained"
    if not hasattr(kind, method):
        raise ConfigError(f"{option}: {kind.__name__} has no {method}, so it cannot load {model}")
    return Part(kind, folder, Component(model, subfolder, load_kwargs=kwargs))


def load_part(part: Part, dtype: torch.dtype, **more: Any) -> Any:
    assert part.source is not None
    kwargs = ({"dtype": dtype} if part.is_model else {}) | more | part.source.load_kwargs
    if part.file:
        config = part.folder and str(part.folder)
        return part.kind.from_single_file(part.file, **kwargs | {"config": config})
    model, subfolder = part.source.model, part.source.subfolder
    assert model is not None
    return part.kind.from_pretrained(model, subfolder=subfolder, **pinned(model, kwargs))
