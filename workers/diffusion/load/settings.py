"""Sets a loaded pipeline's scheduler, expert boundary and VAE switches."""

import inspect
from typing import Any

from diffusers import SchedulerMixin

from ....stages.types.diffusion_loading import LoadingOptions
from ....transport.errors import ConfigError, unknown
from .components import find_class

# A multistep scheduler tries these spacings before its flow sigmas.
_SPACINGS = ("use_karras_sigmas", "use_lu_lambdas", "use_exponential_sigmas", "use_beta_sigmas")


def apply_settings(pipe: Any, options: LoadingOptions, modules: dict[str, Any]) -> None:
    for option in ("scheduler", "scheduler_config", "flow_shift"):
        if getattr(options, option):
            if getattr(pipe, "scheduler", None) is None:
                raise ConfigError(f"{option}: {type(pipe).__name__} has no scheduler")
            pipe.scheduler = _scheduler(pipe.scheduler, options, modules)
            break
    if options.boundary_ratio is not None:
        if getattr(pipe, "transformer_2", None) is None or "boundary_ratio" not in pipe.config:
            raise ConfigError("boundary_ratio: this model has no second transformer to switch to")
        pipe.register_to_config(boundary_ratio=options.boundary_ratio)
    if options.vae_slicing:
        _vae(pipe, "slicing").enable_slicing()
    if options.vae_tiling is not False:
        enable = _vae(pipe, "tiling").enable_tiling
        sizes = {} if options.vae_tiling is True else options.vae_tiling
        check_keys("vae_tiling", sizes, enable)
        enable(**sizes)


def check_keys(option: str, given: dict[str, Any], function: Any) -> None:
    """Named parameters only: **kwargs would swallow any misspelling."""
    parameters = inspect.signature(function).parameters.values()
    names = [p.name for p in parameters if p.kind is not p.VAR_KEYWORD]
    for key in given:
        if key not in names:
            raise ConfigError(f"{option}.{key}: {unknown('key', key, names)}")


def _vae(pipe: Any, feature: str) -> Any:
    vae = getattr(pipe, "vae", None)
    has_switch = hasattr(vae, f"use_{feature}") and hasattr(vae, f"enable_{feature}")
    # Some, as Cosmos's, have the switch for tiling and no method that makes tiles.
    if not has_switch or (feature == "tiling" and not any("tile" in n for n in dir(type(vae)))):
        lacking = f"{type(vae).__name__} has no {feature}" if vae else "this model has no VAE"
        raise ConfigError(f"vae_{feature}: {lacking}")
    return vae


def _scheduler(own: Any, options: LoadingOptions, modules: dict[str, Any]) -> Any:
    kind = type(own)
    if options.scheduler:
        kind = find_class("scheduler", options.scheduler, modules, SchedulerMixin)
    check_keys("scheduler_config", options.scheduler_config, kind)
    changes = dict(options.scheduler_config)
    if options.flow_shift:
        names = inspect.signature(kind).parameters
        changes |= {key: options.flow_shift for key in ("shift", "flow_shift") if key in names}
    try:
        scheduler = kind.from_config(own.config, **changes)
    except (ValueError, TypeError, NotImplementedError, ImportError) as error:
        option = "scheduler_config" if options.scheduler_config else "scheduler"
        raise ConfigError(f"{option}: {error}") from error
    if options.scheduler and {_family(own), _family(scheduler)} == {"flow-matching", "diffusion"}:
        flows = "{use_flow_sigmas: true, prediction_type: flow_prediction}"
        can_flow = _settings(scheduler).get("use_flow_sigmas") is False
        raise ConfigError(
            f"scheduler: this is a {_family(own)} model, and {kind.__name__} a "
            f"{_family(scheduler)} scheduler"
            + (f" without `scheduler_config: {flows}`" if can_flow else "")
        )
    if options.flow_shift:
        _check_shift_applies(scheduler)
    return scheduler


def _settings(scheduler: Any) -> dict[str, Any]:
    """A config also keeps the keys of the scheduler that it was made from."""
    names = inspect.signature(type(scheduler)).parameters
    return {key: value for key, value in scheduler.config.items() if key in names}


def _family(scheduler: Any) -> str | None:
    settings = _settings(scheduler)
    if "shift" in settings or settings.get("use_flow_sigmas"):
        return "flow-matching"
    return "diffusion" if "beta_schedule" in settings else None


def _check_shift_applies(scheduler: Any) -> None:
    settings, name = _settings(scheduler), type(scheduler).__name__
    if _family(scheduler) != "flow-matching" or not settings.keys() & {"shift", "flow_shift"}:
        raise ConfigError(
            f"flow_shift: has no effect, as {name} is not set up for flow matching. It needs a "
            "flow-matching model, whose `scheduler` has `shift`, or `use_flow_sigmas: true`"
        )
    for key in ("use_dynamic_shifting", *(_SPACINGS if "flow_shift" in settings else ())):
        if settings.get(key):
            raise ConfigError(
                f"flow_shift: has no effect, as {name} has `{key}`; "
                f"add `scheduler_config: {{{key}: false}}`"
            )
