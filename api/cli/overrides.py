"""`--set STAGE.OPTION=VALUE`."""

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ruamel.yaml.error import YAMLError

from ..orchestrator.config.loading import Source, parse_yaml
from ..stages.options.common import WEIGHT_FILES
from ..transport.errors import ConfigError, unknown

_NAMES = ("model", "call", "revision", "lora_path", "key_file")
_ALWAYS_TEXT = ("system", "template", "prompt", "negative_prompt", *_NAMES)


def overridden(source: Source, settings: list[str]) -> Source:
    for setting in settings:
        key, equals, text = setting.partition("=")
        stage, *path = key.split(".")
        if not equals or not path:
            raise ConfigError(f"--set {setting}: expected STAGE.OPTION=VALUE")
        stages = source.data.get("stages") if isinstance(source.data, Mapping) else None
        if not isinstance(stages, Mapping):
            break  # load_config says what is wrong with the file
        home = ["stages", stage] if stage in stages else [stage]
        if stage not in stages and stage != "serve":
            raise ConfigError(f"--set {setting}: {unknown('stage', stage, map(str, stages))}")
        try:
            value = _from_here(path, _value(path, text))
        except (YAMLError, ValueError) as error:
            raise ConfigError(f"--set {setting}: {getattr(error, 'problem', error)}") from None
        source = replace(source, data=_with(source.data, [*home, *path], value))
    return source


def _value(path: list[str], text: str) -> Any:
    if path[-1] in _ALWAYS_TEXT and text != "null":
        return text
    if text.startswith(("[", "{", '"', "'")):
        return parse_yaml(text)
    if text.replace(".", "").replace("-", "").replace("+", "").isalnum():
        value = parse_yaml(text)
        if value is None or isinstance(value, int | float):
            return value
    return text


def _from_here(path: list[str], value: Any) -> Any:
    """A path on the command line starts from the working folder, not from the config's."""
    if isinstance(value, Mapping):
        return {key: _from_here([*path, key], part) for key, part in value.items()}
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
        case ["key_file"]:
            local = not value.startswith("~")
        case _:
            local = False
    return os.path.abspath(value) if local else value


def _with(data: Any, path: list[str], value: Any) -> Any:
    """Copies along the path, since YAML anchors let stages share a mapping."""
    if not path:
        return value
    data = data if isinstance(data, Mapping) else {}
    return {**data, path[0]: _with(data.get(path[0]), path[1:], value)}
