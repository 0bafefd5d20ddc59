"""Adapts diffusers' own step caches, so that their hooks keep their state with each run.

All knowledge of diffusers' hook internals is in this module. The tests compare each cache with the
stock one, so they fail when those internals change.
"""

import copy
import inspect
import re
from collections.abc import Callable
from functools import lru_cache, partial
from types import SimpleNamespace
from typing import Any

import torch
from diffusers import hooks
from diffusers.hooks._common import _ALL_TRANSFORMER_BLOCK_IDENTIFIERS
from diffusers.hooks._helpers import TransformerBlockMetadata, TransformerBlockRegistry
from diffusers.hooks.hooks import CacheContext
from msgspec import structs

from ....stages.types.diffusion_acceleration import FirstBlockCache, MagCache, TaylorSeerCache
from ....transport.errors import ConfigError
from ..calls import Function
from ..run import Run
from .per_run import HookRunner

_ATTENTION = r".*\.(attn\d?|attention)"  # diffusers' own patterns miss attn1, attn2 and UNets.
# A step count that no run reaches. MagCache prints and forgets its calibration at its last step.
_NO_END = 2**31


def skippable(denoisers: dict[str, Any]) -> dict[str, Any]:
    """Leave out ControlNets: each of their blocks gives an output, so none can be skipped."""
    return {name: model for name, model in denoisers.items() if "controlnet" not in name}


def block_lists(model: Any) -> list[list[Any]]:
    """Return a transformer's lists of blocks in the order in which they run. A UNet has none."""
    return [
        list(child)
        for name, child in model.named_children()
        if name in _ALL_TRANSFORMER_BLOCK_IDENTIFIERS and isinstance(child, torch.nn.ModuleList)
    ]


def blocks_of(model: Any) -> list[Any]:
    return [block for each in block_lists(model) for block in each]


class Streams:
    """Knows where a kind of block takes and returns its streams: image tokens, and perhaps text.

    Raises `ConfigError` in the name of `option` if diffusers does not describe the block."""

    def __init__(self, block: Any, option: str = "cache") -> None:
        signature = inspect.signature(type(block).forward)
        self._names = list(signature.parameters)[1:]
        try:
            known = TransformerBlockRegistry.get(type(block))
        except ValueError:  # A block that returns a single tensor needs no description.
            if signature.return_annotation not in (torch.Tensor, "torch.Tensor"):
                raise ConfigError(
                    f"{option}: diffusers does not know what a {type(block).__name__} returns"
                ) from None
            known = TransformerBlockMetadata(0, None, hidden_states_argument_name=self._names[0])
            TransformerBlockRegistry.register(type(block), known)
        image = known.hidden_states_argument_name
        # diffusers' hooks look for `hidden_states` even in blocks that call it `x`.
        known._cached_parameter_indices = {image: 0} | {n: i for i, n in enumerate(self._names)}
        # Maps each stream's argument to its index in the block's output.
        self._indices = {image if image in self._names else self._names[0]: 0}
        if (text := known.return_encoder_hidden_states_index) is not None:
            self._indices = {
                image: known.return_hidden_states_index,
                known.encoder_hidden_states_argument_name: text,
            }

    def given(self, args: Any, kwargs: Any) -> list[Any]:
        """Return the streams among a call's arguments."""
        arguments = dict(zip(self._names, args, strict=False)) | kwargs
        return [arguments[name] for name in self._indices]

    def replaced(self, args: Any, kwargs: Any, streams: list[Any]) -> dict[str, Any]:
        """Return a call's arguments by name, with `streams` instead of those it was `given`."""
        others = dict(zip(self._indices, streams, strict=True))
        return dict(zip(self._names, args, strict=False)) | dict(kwargs) | others

    def returned(self, output: Any) -> list[Any]:
        """Return the streams in a block's output, in the order of `given`."""
        return [output[i] for i in self._indices.values()] if len(self._indices) > 1 else [output]

    def filled(self, compute: Callable[[], Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call `compute`, and put the input in place of any stream that it returns as None.

        A last block may drop its text tokens, and diffusers' hooks would subtract from None."""
        output = compute()
        if isinstance(output, tuple) and any(part is None for part in output):
            pairs = zip(self.returned(output), self.given(args, kwargs), strict=True)
            return self.output([old if new is None else new for new, old in pairs])
        return output

    def output(self, streams: list[Any]) -> Any:
        """Arrange streams as the block returns them."""
        return tuple(self.returned(streams)) if len(streams) > 1 else streams[0]


def first_block(options: FirstBlockCache, model: Any, runner: HookRunner) -> None:
    config = hooks.FirstBlockCacheConfig(options.threshold)
    _adopt(model, runner, partial(hooks.apply_first_block_cache, model, config))


def taylorseer(options: TaylorSeerCache, model: Any, runner: HookRunner) -> None:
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
    if not _adopt(model, runner, partial(hooks.apply_taylorseer_cache, model, config)):
        raise ConfigError(
            f"cache: taylorseer's patterns match no module of {type(model).__name__}; name some "
            "in `cache_identifiers`"
        )


class Magnitudes:
    """MagCache, with its config fitted to each run. diffusers' config is for one step count."""

    def __init__(self, options: MagCache, runner: HookRunner) -> None:
        self.ratios = options.mag_ratios
        self._options = options
        self._runner = runner
        self._fitted = lru_cache(64)(self._config)

    def _current(self) -> Any:
        """Return the config for the run whose hook is running."""
        steps = self._runner.current.run.total or len(self.ratios or ())
        return self._fitted(steps if self.ratios else _NO_END)

    def _config(self, steps: int) -> Any:
        given = structs.asdict(self._options) | {"mag_ratios": self.ratios}
        return hooks.MagCacheConfig(**given, num_inference_steps=steps, calibrate=not self.ratios)

    def apply(self, model: Any) -> None:
        apply = partial(hooks.apply_mag_cache, model, self._config(2))
        for hook in _adopt(model, self._runner, apply, self._align):
            hook.config = _Forwarding(self._current)

    def _align(self, state: Any) -> None:
        """Set the hook's step from the run, because the hook counts its own forwards.

        A second transformer takes over in mid-run, and some samplers make two forwards a step."""
        if (run := self._runner.current.run).total:
            state.step_index = run.step

    def calibrate(self, run: Run) -> None:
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


class _Forwarding:
    """Reads each attribute from the object that `target` returns at that moment."""

    def __init__(self, target: Callable[[], Any]) -> None:
        self._target = target

    def __getattr__(self, name: str) -> Any:
        return getattr(self._target(), name)


class _PerRun:
    """Replaces a hook's `StateManager`, and gives it the state of the current run."""

    _context = True  # MagCache would set a context if it found none.

    def __init__(self, manager: Any, runner: HookRunner, align: Function | None) -> None:
        manager.set_context(CacheContext("fresh"))
        self._fresh = copy.deepcopy(manager.get_state())
        self._runner = runner
        self._align = align

    def get_state(self) -> Any:
        state = self._runner.current.state(self, self._fresh)
        if self._align:
            self._align(state)
        return state


def _adopt(
    model: Any, runner: HookRunner, apply: Function, align: Function | None = None
) -> list[Any]:
    """Let `apply` register diffusers' hooks, move them to `runner`, and return them.

    `align` may adjust a run's state each time that a hook reads it."""

    def registered() -> list[tuple[Any, str]]:
        hooked = (each for each in model.modules() if hasattr(each, "_diffusers_hook"))
        return [(module, name) for module in hooked for name in module._diffusers_hook.hooks]

    before = set(registered())
    apply()
    managers: dict[Any, _PerRun] = {}
    adopted = []
    for module, name in registered():
        if (module, name) not in before:
            hook = module._diffusers_hook.get_hook(name)
            module._diffusers_hook.remove_hook(name, recurse=False)
            if (manager := hook.state_manager) not in managers:
                managers[manager] = _PerRun(manager, runner, align)
            hook.state_manager = managers[manager]
            compute: Function = runner.compute
            if hasattr(hook, "_metadata"):  # Only the hooks for transformer blocks have this.
                compute = partial(Streams(module).filled, compute)
            hook.fn_ref = SimpleNamespace(original_forward=compute)
            runner.attach(module, partial(hook.new_forward, module))
            adopted.append(hook)
    return adopted
