"""Applies `--set STAGE.OPTION=VALUE` to a config, before the config is validated."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from ruamel.yaml.error import YAMLError

from ..orchestrator.config.document import PipelineConfig
from ..orchestrator.config.loading import Source, parse_yaml, read_source
from ..stages.options.common import WEIGHT_FILES
from ..transport.errors import ConfigError, unknown

# The values of these options stay text, even if they look like a number or a YAML list.
_NAMES = ("model", "call", "revision", "lora_path", "key_file", "result_cache")
_ALWAYS_TEXT = ("system", "template", "prompt", "negative_prompt", *_NAMES)


def read_all(configs: list[str], settings: list[str]) -> list[Source]:
    """Read several configs, and apply each `--set` to all of those that have its stage.

    Stages that were alike then stay alike, and go on sharing their processes. A setting that starts
    with `NAME:` is only for the config of that name."""
    sources = [read_source(config) for config in configs]
    names = [_names(config, source) for config, source in zip(configs, sources, strict=True)]
    for setting in settings:
        scopes = (name for own in names for name in own if setting.startswith(f"{name}:"))
        if scope := max(scopes, key=len, default=None):
            setting = setting.removeprefix(f"{scope}:")
            chosen = [at for at, own in enumerate(names) if scope in own]
        else:
            stage = setting.partition(".")[0]
            sections = (("serve", *_section(each, "stages")) for each in sources)
            chosen = [at for at, own in enumerate(sections) if stage in own or _is_top(setting)]
        if not chosen and sources[1:]:
            stages = {str(name) for source in sources for name in _section(source, "stages")}
            raise ConfigError(
                f"--set {setting}: expected [NAME:]STAGE.OPTION=VALUE, with a NAME among "
                f"{', '.join(configs)} and a STAGE among {', '.join(sorted(stages))}"
            )
        for at in chosen or [0]:
            sources[at] = overridden(sources[at], [setting])
    return sources


def _names(config: str, source: Source) -> set[str]:
    """Return a config's names: the argument as it was typed, its stem, and its `serve.model`."""
    name = _section(source, "serve").get("model")
    return {config, Path(config).stem, name if isinstance(name, str) else config}


def _is_top(setting: str) -> bool:
    """Return whether a setting is for an option of the whole pipeline, such as `result_cache`."""
    return setting.partition("=")[0] in PipelineConfig.__struct_fields__


def _section(source: Source, key: str) -> Mapping[Any, Any]:
    """Return a top-level mapping, or an empty one. `load_config` says what is wrong with a file."""
    section = source.data.get(key) if isinstance(source.data, Mapping) else None
    return section if isinstance(section, Mapping) else {}


def overridden(source: Source, settings: list[str]) -> Source:
    """Return a copy of `source` with each of the `--set` flags applied in turn."""
    for setting in settings:
        key, equals, text = setting.partition("=")
        stage, *path = key.split(".")
        if not equals or not (path or _is_top(setting)):
            expected = "STAGE.OPTION=VALUE, or a pipeline's OPTION=VALUE"
            raise ConfigError(f"--set {setting}: expected {expected}")
        if not (stages := _section(source, "stages")):
            break
        if not path:
            prefix, path = [], [key]
        elif stage in stages or stage == "serve":
            prefix = ["stages", stage] if stage in stages else [stage]
        else:
            raise ConfigError(f"--set {setting}: {unknown('stage', stage, map(str, stages))}")
        try:
            value = _with_absolute_paths(path, _parse(path, text))
        except (YAMLError, ValueError) as error:
            raise ConfigError(f"--set {setting}: {getattr(error, 'problem', error)}") from None
        source = replace(source, data=_replaced(source.data, [*prefix, *path], value))
    return source


def _parse(path: list[str], text: str) -> Any:
    """Read numbers, booleans, null, quoted text, lists and mappings as YAML. The rest is text."""
    if path[-1] in _ALWAYS_TEXT and text != "null":
        return text
    if text.startswith(("[", "{", '"', "'")):
        return parse_yaml(text)
    if text.replace(".", "").replace("-", "").replace("+", "").isalnum():
        value = parse_yaml(text)
        if value is None or isinstance(value, int | float):
            return value
    return text


def _with_absolute_paths(path: list[str], value: Any) -> Any:
    """Make the file names in the value of the option at `path` absolute.

    A file name on the command line starts from the working folder, while the config loader would
    start from the config's folder.
    """
    if isinstance(value, Mapping):
        return {key: _with_absolute_paths([*path, key], item) for key, item in value.items()}
    if not isinstance(value, str):
        return value
    match path[2:] if path[0] in ("components", "inputs") else path:
        case ["model" | "lora_path"] | ["load_kwargs", "config"]:
            is_file = value.endswith(WEIGHT_FILES) and os.path.isfile(value)
            local = value.startswith(".") or os.path.isdir(value) or is_file
        case (
            ["call" | "batch_key" | "pipeline_class" | "scheduler" | "class" | "worker_extension"]
            | ["type" | "transform" | "each"]
            | ["when" | "unless", "call"]
        ):
            local = os.path.isfile(value.rpartition(":")[0])
        case ["key_file" | "result_cache"]:
            local = not value.startswith("~")
        case _:
            local = False
    return os.path.abspath(value) if local else value


def _replaced(data: Any, path: list[str], value: Any) -> Any:
    """Return `data` with `value` at `path`.

    The mappings along the path are copied, because YAML anchors let stages share a mapping.
    """
    if not path:
        return value
    data = data if isinstance(data, Mapping) else {}
    return {**data, path[0]: _replaced(data.get(path[0]), path[1:], value)}
