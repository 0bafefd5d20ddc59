"""Finds and reads a pipeline's description: a file, a shipped config, a mapping or a model."""

import json
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError, YAMLError

from ... import stage_configs
from ...stages.options.common import HUB_ID, WEIGHT_FILES
from ...stages.pickles import Pickle
from ...stages.types.embedding import is_cross_encoder
from ...stages.types.task import task_of
from ...transport.errors import ConfigError, unknown
from .document import PipelineConfig
from .objects import as_plain

MAX_CONFIG_BYTES = 2**20
SHIPPED = Path(stage_configs.__file__).resolve().parent
_TYPE_FILES = [
    "model_index.json",
    "config.json",
    "modules.json",
    "config_sentence_transformers.json",
]
_UNREADABLE = (OSError, ValueError, TypeError, AttributeError)  # The model's loader reports these.


@dataclass(frozen=True)
class Source:
    """A pipeline's description as it was written, before any check."""

    data: Any
    origin: str  # Names the source in error messages.
    folder: Path  # The folder that its relative paths start from.
    pickles: list[Pickle] = field(default_factory=list)  # Of the callables that `data` names.

    def without_result_cache(self) -> "Source":
        """Return the description for a run that must reach the stages, such as a measurement."""
        if not isinstance(self.data, Mapping):
            return self
        own = ("result_cache", "result_cache_size")
        return replace(self, data={key: each for key, each in self.data.items() if key not in own})


ConfigLike = str | os.PathLike[str] | Mapping[str, Any] | PipelineConfig | Source


def shipped_names() -> list[str]:
    """Return the names of the configs that come with omnistage."""
    return sorted(path.stem for path in SHIPPED.glob("*.yaml"))


def read_source(config: ConfigLike) -> Source:
    """Read a description. A model's folder, file or hub id stands for a pipeline of one stage."""
    if isinstance(config, Source):
        return config
    if isinstance(config, Mapping | PipelineConfig):
        pickles: list[Pickle] = []
        try:
            return Source(as_plain(config, pickles), "config", Path.cwd(), pickles)
        except RecursionError:
            raise ConfigError("config: nested too deeply") from None
        except ConfigError as error:
            raise ConfigError(f"config: {error}") from error.__cause__
    name = os.fspath(config)
    path = Path(os.path.expanduser(name))
    if name in shipped_names() and not os.path.isfile(path):
        path = SHIPPED / f"{name}.yaml"
    if os.path.isdir(path):
        return _one_stage(str(path.resolve()), path)
    if os.path.isfile(path) and path.suffix in WEIGHT_FILES:
        return _one_stage(str(path.absolute()), path)
    if os.path.exists(path):
        return Source(_read_yaml(path), str(path), path.absolute().parent)
    if path.suffix in (".yaml", ".yml", ".json", ".safetensors") or not HUB_ID.fullmatch(name):
        raise ConfigError(f"{name}: no such file or folder")
    return _one_stage(name, _hub_folder(name))


def parse_yaml(text: str | bytes) -> Any:
    """Parse YAML 1.2, in which `1e-3` is a number, `no` a word, and a duplicate key an error."""
    return YAML(typ="safe", pure=True).load(text)


def _read_yaml(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            text = file.read(MAX_CONFIG_BYTES + 1)
        if len(text) > MAX_CONFIG_BYTES:
            raise ConfigError(f"{path}: over the limit of {MAX_CONFIG_BYTES} bytes")
        return parse_yaml(text)
    except MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise ConfigError(f"{path}{line}: {error.problem}") from None
    except RecursionError:
        raise ConfigError(f"{path}: nested too deeply") from None
    except (OSError, YAMLError, ValueError, TypeError) as error:
        raise ConfigError(f"{path}: {error}") from None


def _one_stage(model: str, path: Path) -> Source:
    """Describe a pipeline that has only this model. The files at `path` tell the stage's type."""
    if path.is_file():
        kind = "text" if path.suffix == ".gguf" else "diffusion"
    elif (path / "model_index.json").exists():
        kind = "diffusion"
    elif (path / "modules.json").exists() and (own := _sentence_transformers_type(path)):
        kind = own
    elif not (path / "config.json").exists():
        raise ConfigError(f"{model}: not a model, as it has no model_index.json or config.json")
    else:
        kind = "text"
        with suppress(*_UNREADABLE):
            config = json.loads((path / "config.json").read_bytes())
            if task_of(config):
                kind = "rerank" if is_cross_encoder(config) else "task"
    return Source({"stages": {"model": {"type": kind, "model": model}}}, model, Path.cwd())


def _sentence_transformers_type(path: Path) -> str | None:
    """Return the stage type for a model that sentence-transformers saved, if there is one."""
    types = {"SentenceTransformer": "embedding", "CrossEncoder": "rerank"}
    with suppress(*_UNREADABLE, KeyError):  # Older versions saved only embedding models.
        saved = json.loads((path / "config_sentence_transformers.json").read_bytes())
        return types.get(saved["model_type"])
    return "embedding"


def _hub_folder(model: str) -> Path:
    """Download only the files that tell a hub model's type, and return their folder."""
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(model, allow_patterns=_TYPE_FILES))
    except (OSError, ValueError) as error:
        raise ConfigError(
            f"{model}: not a file, not a model that the hub gave ({type(error).__name__}), and an "
            + unknown("shipped config", model, shipped_names())
        ) from error
