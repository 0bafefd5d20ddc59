"""Adapts diffusers' own step caches, so that their hooks keep their state with each run.

Only this module knows the internals of those hooks. The tests compare each cache with the
stock one, so they fail when those internals change.
"""

import re
from functools import lru_cache, partial
from types import SimpleNamespace
from typing import Any

import torch
from diffusers import hooks
from diffusers.hooks.hooks import CacheContext
from diffusers.hooks.mag_cache import MagCacheState
from msgspec import structs

from ....stages.types.diffusion_acceleration import FirstBlockCache, MagCache, TaylorSeerCache
from ....transport.errors import ConfigError
from ...model.wrapping import Function
from ..blocks import Streams
from ..run import Run
from .per_run import HookRunner

_ATTENTION = r".*\.(attn\d?|attention)"  # diffusers' own patterns miss attn1, attn2 and UNets.
# A step count that no run reaches. MagCache prints and forgets its calibration at its last step.
_NO_END = 2**31


def first_block(options: FirstBlockCache, model: Any, runner: HookRunner) -> None:
    """Apply diffusers' first-block cache to one denoiser."""
    config = hooks.FirstBlockCacheConfig(options.threshold)
    _adopt(hooks.apply_first_block_cache, model, config, runner)


def taylorseer(options: TaylorSeerCache, model: Any, runner: HookRunner) -> None:
    """Apply diffusers' TaylorSeer to one denoiser, and refuse patterns that match nothing."""
    settings = structs.asdict(options)
    dtype = options.taylor_factors_dtype
    settings["taylor_factors_dtype"] = getattr(torch, dtype) if dtype else model.dtype
    if not options.use_lite_mode:
        settings["cache_identifiers"] = options.cache_identifiers or [_ATTENTION]
    config = hooks.TaylorSeerCacheConfig(**settings)
    names = [name for name, _ in model.named_modules()]
    for pattern in [*(options.cache_identifiers or ()), *(options.skip_predict_identifiers or ())]:
        if not any(re.fullmatch(pattern, name) for name in names):
            raise ConfigError(f"cache: {pattern!r} matches no module of {type(model).__name__}")
    if not _adopt(hooks.apply_taylorseer_cache, model, config, runner):
        raise ConfigError(
            f"cache: taylorseer's patterns match no module of {type(model).__name__}; name some "
            "in `cache_identifiers`"
        )


class Magnitudes:
    """Stands in for MagCache's config, which diffusers builds for a single step count.

    The config's attributes are read from one that is fitted to the run whose hook is running, so
    no member of this class may share a name with them."""

    def __init__(self, options: MagCache, runner: HookRunner) -> None:
        self.ratios = options.mag_ratios
        self._options = options
        self._runner = runner
        self._fitted = lru_cache(64)(self._config)

    def __getattr__(self, name: str) -> Any:
        steps = self._runner.current.run.total or len(self.ratios or ())
        return getattr(self._fitted(steps if self.ratios else _NO_END), name)

    def _config(self, steps: int) -> Any:
        given = structs.asdict(self._options) | {"mag_ratios": self.ratios}
        return hooks.MagCacheConfig(**given, num_inference_steps=steps, calibrate=not self.ratios)

    def apply(self, model: Any) -> None:
        """Apply diffusers' MagCache to one denoiser. All denoisers share the ratios."""
        _adopt(hooks.apply_mag_cache, model, self, self._runner)

    def measure_ratios(self, run: Run) -> None:
        """Finish `run`, and take the ratios that its first branch of guidance measured."""
        states: dict[Any, Any] = {}
        run.on_progress = lambda: states.update(run.cache_state)
        run.finish()
        firsts: dict[Any, list[float]] = {}
        for key, state in states.items():
            if hasattr(state, "calibration_ratios"):
                firsts.setdefault(key[0], state.calibration_ratios)
        ratios = [round(ratio, 5) for each in firsts.values() for ratio in each]
        if len(ratios) < 2:
            raise ConfigError("cache: mag needs a `warmup` of several steps, or `mag_ratios`")
        self.ratios = ratios


def _adopt(apply: Function, model: Any, config: Any, runner: HookRunner) -> bool:
    """Let `apply` register diffusers' hooks, and move them to `runner`. Return False if none."""

    def registered() -> list[tuple[Any, str]]:
        hooked = (each for each in model.modules() if hasattr(each, "_diffusers_hook"))
        return [(module, name) for module in hooked for name in module._diffusers_hook.hooks]

    before = set(registered())
    apply(model, config)
    added = [each for each in registered() if each not in before]
    for module, name in added:
        hook = module._diffusers_hook.get_hook(name)
        module._diffusers_hook.remove_hook(name, recurse=False)
        hook.state_manager.set_context(CacheContext("fresh"))
        get_state = partial(_own_state, runner, hook.state_manager)
        # Without `_context`, MagCache would try to set one.
        hook.state_manager = SimpleNamespace(get_state=get_state, _context=True)
        compute: Function = runner.compute
        if hasattr(hook, "_metadata"):  # Only the hooks for transformer blocks have this.
            compute = partial(Streams(module).filled, compute)
        hook.fn_ref = SimpleNamespace(original_forward=compute)
        runner.attach(module, partial(hook.new_forward, module))
    return bool(added)


def _own_state(runner: HookRunner, manager: Any) -> Any:
    """Return the current run's copy of the state in diffusers' `manager`, which stays unused."""
    state, run = runner.current.state(manager, manager.get_state()), runner.current.run
    # MagCache counts its own forwards as steps. But a second transformer takes over in mid-run, and
    # some samplers make two forwards a step.
    if isinstance(state, MagCacheState) and run.total:
        state.step_index = run.step
    return state
