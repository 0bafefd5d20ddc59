"""Sets a loaded pipeline's scheduler, expert boundary, and VAE slicing and tiling."""

from typing import Any

from diffusers import SchedulerMixin

from ....stages.types.diffusion_loading import LoadingOptions
from ....transport.errors import ConfigError
from ...model.checks import check_keys, parameters
from .components import find_class

# A multistep scheduler prefers each of these spacings to its flow sigmas, and so ignores its shift.
_SPACINGS = ("use_karras_sigmas", "use_lu_lambdas", "use_exponential_sigmas", "use_beta_sigmas")
_FLOW_CONFIG = "`scheduler_config: {use_flow_sigmas: true, prediction_type: flow_prediction}`"


def apply_settings(pipe: Any, options: LoadingOptions, modules: dict[str, Any]) -> None:
    """Apply each option, and refuse one that would have no effect on this pipeline."""
    if given := [n for n in ("scheduler", "scheduler_config", "flow_shift") if getattr(options, n)]:
        if getattr(pipe, "scheduler", None) is None:
            raise ConfigError(f"{given[0]}: {type(pipe).__name__} has no scheduler")
        old = pipe.scheduler
        kind = type(old)
        if options.scheduler:
            kind = find_class("scheduler", options.scheduler, modules, SchedulerMixin)
        new = new_scheduler(old, kind, options.scheduler_config, options.flow_shift)
        for each in (pipe, *vars(pipe).values()):  # A combined pipeline has others inside it.
            if not isinstance(each, dict) and getattr(each, "scheduler", None) is old:
                each.scheduler = new
    if options.boundary_ratio is not None:
        if getattr(pipe, "transformer_2", None) is None or "boundary_ratio" not in pipe.config:
            raise ConfigError("boundary_ratio: this model has no second transformer to switch to")
        pipe.register_to_config(boundary_ratio=options.boundary_ratio)
    if options.vae_slicing:
        _enable_vae_feature(pipe, "slicing", {})
    if (tiling := options.vae_tiling) is not False:
        _enable_vae_feature(pipe, "tiling", {} if tiling is True else tiling)


def _enable_vae_feature(pipe: Any, feature: str, arguments: dict[str, Any]) -> None:
    vae = getattr(pipe, "vae", None)
    enable: Any = getattr(vae, f"enable_{feature}", None)
    # Some VAEs, such as Cosmos's, have the switch for tiling and no method that makes tiles.
    implemented = feature != "tiling" or any("tile" in name for name in dir(type(vae)))
    if not (enable and hasattr(vae, f"use_{feature}") and implemented):
        lacking = f"{type(vae).__name__} has no {feature}" if vae else "this model has no VAE"
        raise ConfigError(f"vae_{feature}: {lacking}")
    check_keys(f"vae_{feature}", arguments, enable)
    enable(**arguments)


def new_scheduler(old: Any, kind: Any, config: dict[str, Any], shift: float | None = None) -> Any:
    """Build a scheduler of this `kind` from the config of the model's own, with these changes."""
    check_keys("scheduler_config", config, kind)
    shifts = parameters(kind) & {"shift", "flow_shift"}
    changes = dict.fromkeys(shifts, shift) if shift else {}
    try:
        new = kind.from_config(old.config, **config | changes)
    except (ValueError, TypeError, NotImplementedError, ImportError) as error:
        option = "scheduler_config" if config else "scheduler"
        raise ConfigError(f"{option}: {error}") from error
    settings = _settings(new)
    if kind is not type(old) and {_family(old), _family(new)} == {"flow-matching", "diffusion"}:
        advice = f" without {_FLOW_CONFIG}" if settings.get("use_flow_sigmas") is False else ""
        raise ConfigError(
            f"scheduler: this is a {_family(old)} model, and {kind.__name__} a "
            f"{_family(new)} scheduler{advice}"
        )
    if shift:
        prefix = f"flow_shift: has no effect, as {kind.__name__}"
        if _family(new) != "flow-matching" or not shifts:
            raise ConfigError(
                f"{prefix} is not set up for flow matching. It needs a flow-matching model, "
                "whose `scheduler` has `shift`, or `use_flow_sigmas: true`"
            )
        for key in ("use_dynamic_shifting", *(_SPACINGS if "flow_shift" in shifts else ())):
            if settings.get(key):
                raise ConfigError(f"{prefix} has `{key}`; add `scheduler_config: {{{key}: false}}`")
    return new


def _settings(scheduler: Any) -> dict[str, Any]:
    """Return a scheduler's config without the keys left over from the one that it was made from."""
    names = parameters(type(scheduler))
    return {key: value for key, value in scheduler.config.items() if key in names}


def _family(scheduler: Any) -> str | None:
    settings = _settings(scheduler)
    if "shift" in settings or settings.get("use_flow_sigmas"):
        return "flow-matching"
    return "diffusion" if "beta_schedule" in settings else None
