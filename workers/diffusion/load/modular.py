"""Recognises a checkpoint for a `ModularPipeline`, and finds where its components are."""

from contextlib import suppress
from typing import Any

import diffusers
from diffusers import DiffusionPipeline, ModularPipeline
from msgspec import structs

from ....stages.types.diffusion_loading import Component, LoadingOptions
from ....transport.errors import ConfigError, unknown
from .components import Checkpoint, ComponentSpec, hub_kwargs

# What `ModularPipeline.from_pretrained` takes, besides the hub's arguments.
_OWN_KEYS = ("trust_remote_code", "workflow")


def is_modular(model: str, kwargs: dict[str, Any]) -> bool:
    """Return whether only a modular pipeline can load this folder or hub repository."""
    with suppress(OSError):
        name = DiffusionPipeline.load_config(model, **hub_kwargs(kwargs)).get("_class_name")
        kind = getattr(diffusers, name, None) if isinstance(name, str) else None
        if isinstance(kind, type):
            return issubclass(kind, ModularPipeline)
    with suppress(OSError):
        return bool(ModularPipeline.load_config(model, **hub_kwargs(kwargs)))
    return False


def empty_pipeline(kind: Any, model: str, kwargs: dict[str, Any]) -> Any:
    """Build the pipeline with its blocks, and without the components that have files."""
    if others := kwargs.keys() - {*hub_kwargs(kwargs), *_OWN_KEYS, "variant"}:
        raise ConfigError(
            f"load_kwargs.{min(others)}: a modular pipeline loads each component by itself, so "
            "give this in that component's `load_kwargs`, under `components`"
        )
    return kind.from_pretrained(model, **{k: v for k, v in kwargs.items() if k != "variant"})


def components(
    pipe: Any, checkpoint: Checkpoint, options: LoadingOptions
) -> dict[str, ComponentSpec]:
    """Return the components that the pipeline's index lists, with `options.components` applied.

    diffusers' own `load_components` would only log a component that fails to load."""
    names = pipe.pretrained_component_names
    for name in options.components.keys() - names:
        problem = unknown("component", name, names)
        raise ConfigError(f"components.{name}: for {type(pipe).__name__}, {problem}")
    specs = {}
    for name in names:
        listed = pipe.get_component_spec(name)
        source = listed.pretrained_model_name_or_path
        for key, given in options.sources_of(name) or [(name, Component())] * bool(source):
            if given is None:
                continue
            if given.model is None and source:
                given = _at_listed_source(given, listed, checkpoint.model)
            specs[key] = checkpoint.given(name, given, listed.type_hint)
    return specs


def _at_listed_source(given: Component, listed: Any, model: str) -> Component:
    """Fill in the source that the index lists, which may be another repository."""
    source = str(listed.pretrained_model_name_or_path)
    own = {"variant": listed.variant, "revision": None if source == model else listed.revision}
    return structs.replace(
        given,
        model=None if source == model else source,
        subfolder=given.subfolder or listed.subfolder,
        load_kwargs={key: value for key, value in own.items() if value} | given.load_kwargs,
    )
