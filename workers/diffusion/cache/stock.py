"""diffusers' own caches, as hooks that keep their state with each request.

All that this package knows of diffusers' hook internals is here. The tests compare each cache with
the stock one, so they fail when those change."""

import copy
import functools
import inspect
import re
from collections.abc import Callable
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
from ..run import Run
from .shares import Shares

_ATTENTION = r".*\.(attn\d?|attention)"  # diffusers' own patterns miss attn1, attn2 and UNets
_NO_END = 2**31  # steps: MagCache prints and forgets its calibration at its last one


def skippable(denoisers: dict[str, Any]) -> dict[str, Any]:
    """A ControlNet's output is that of every block, so none of its blocks can be skipped."""
    return {name: model for name, model in denoisers.items() if "controlnet" not in name}


def block_lists(model: Any) -> list[list[Any]]:
    """A transformer's blocks in the order in which they run. A UNet has no such line of them."""
    return [
        list(child)
        for name, child in model.named_children()
        if name in _ALL_TRANSFORMER_BLOCK_IDENTIFIERS and isinstance(child, torch.nn.ModuleList)
    ]


def blocks_of(model: Any) -> list[Any]:
    return [block for each in block_lists(model) for block in each]


class Streams:
    """Where a kind of block takes and returns its image tokens and, perhaps, its text tokens."""

    def __init__(self, block: Any, option: str = "cache") -> None:
        signature = inspect.signature(type(block).forward)
        self._names = list(signature.parameters)[1:]
        try:
            known = TransformerBlockRegistry.get(type(block))
        except ValueError:  # one that returns a single tensor needs no introduction
            if signature.return_annotation not in (torch.Tensor, "torch.Tensor"):
                raise ConfigError(
                    f"{option}: diffusers does not know what a {type(block).__name__} returns"
                ) from None
            known = TransformerBlockMetadata(0, None, hidden_states_argument_name=self._names[0])
            TransformerBlockRegistry.register(type(block), known)
        image = known.hidden_states_argument_name
        # diffusers' hooks look for `hidden_states` even in blocks that call it `x`.
        known._cached_parameter_indices = {image: 0} | {n: i for i, n in enumerate(self._names)}
        self._places = {image if image in self._names else self._names[0]: 0}
        if (text := known.return_encoder_hidden_states_index) is not None:
            self._places = {
                image: known.return_hidden_states_index,
                known.encoder_hidden_states_argument_name: text,
            }

    def given(self, args: Any, kwargs: Any) -> list[Any]:
        arguments = dict(zip(self._names, args, strict=False)) | kwargs
        return [arguments[name] for name in self._places]

    def replaced(self, args: Any, kwargs: Any, streams: list[Any]) -> dict[str, Any]:
        """The call's arguments by name, with these in place of what it was `given`."""
        others = dict(zip(self._places, streams, strict=True))
        return dict(zip(self._names, args, strict=False)) | dict(kwargs) | others

    def returned(self, output: Any) -> list[Any]:
        return [output[i] for i in self._places.values()] if len(self._places) > 1 else [output]

    def filled(self, compute: Callable[[], Any], /, *args: Any, **kwargs: Any) -> Any:
        """For a last block that returns None for its text, which diffusers' hooks subtract."""
        output = compute()
        if isinstance(output, tuple) and any(part is None for part in output):
            pairs = zip(self.returned(output), self.given(args, kwargs), strict=True)
            return self.output([old if new is None else new for new, old in pairs])
        return output

    def output(self, streams: list[Any]) -> Any:
        return tuple(self.returned(streams)) if len(streams) > 1 else streams[0]


def first_block(options: FirstBlockCache, model: Any, shares: Shares) -> None:
    config = hooks.FirstBlockCacheConfig(options.threshold)
    apply = functools.partial(hooks.apply_first_block_cache, model, config)
    _adopt(model, shares, apply)


def taylorseer(options: TaylorSeerCache, model: Any, shares: Shares) -> None:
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
    if not _adopt(model, shares, functools.partial(hooks.apply_taylorseer_cache, model, config)):
        raise ConfigError(
            f"cache: taylorseer's patterns match no module of {type(model).__name__}; name some "
            "in `cache_identifiers`"
        )


class Magnitudes:
    """MagCache's config, which in diffusers is for one number of steps, fitted to each request."""

    def __init__(self, options: MagCache, shares: Shares) -> None:
        self.ratios = options.mag_ratios
        self._options = options
        self._shares = shares
        self._fitted = functools.lru_cache(64)(self._config)

    def _current(self) -> Any:
        steps = self._shares.current.run.total or len(self.ratios or ())
        return self._fitted(steps if self.ratios else _NO_END)

    def _config(self, steps: int) -> Any:
        given = structs.asdict(self._options) | {"mag_ratios": self.ratios}
        return hooks.MagCacheConfig(**given, num_inference_steps=steps, calibrate=not self.ratios)

    def apply(self, model: Any) -> None:
        apply = functools.partial(hooks.apply_mag_cache, model, self._config(2))
        for hook in _adopt(model, self._shares, apply, self._align):
            hook.config = _Forwarding(self._current)

    def _align(self, state: Any) -> None:
        """A second transformer takes over in mid-run, and some samplers call twice a step."""
        if (run := self._shares.current.run).total:
            state.step_index = run.step

    def calibrate(self, run: Run) -> None:
        """Takes the ratios from a whole run's first branch of guidance."""
        states: dict[Any, Any] = {}
        run.on_progress = lambda: states.update(run.memory)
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
    def __init__(self, target: Callable[[], Any]) -> None:
        self._target = target

    def __getattr__(self, name: str) -> Any:
        return getattr(self._target(), name)


class _PerRequest:
    """In place of a hook's StateManager."""

    _context = True  # MagCache sets one where it finds none

    def __init__(self, manager: Any, shares: Shares, align: Callable[[Any], None] | None) -> None:
        manager.set_context(CacheContext("fresh"))
        self._fresh = copy.deepcopy(manager.get_state())
        self._shares = shares
        self._align = align

    def get_state(self) -> Any:
        state = self._shares.current.state(self, self._fresh)
        if self._align:
            self._align(state)
        return state


def _adopt(
    model: Any,
    shares: Shares,
    apply: Callable[[], None],
    align: Callable[[Any], None] | None = None,
) -> list[Any]:
    """Lets diffusers place its hooks, then moves them from the modules to `shares`."""

    def placed() -> list[tuple[Any, str]]:
        hooked = (each for each in model.modules() if hasattr(each, "_diffusers_hook"))
        return [(module, name) for module in hooked for name in module._diffusers_hook.hooks]

    before = set(placed())
    apply()
    managers: dict[Any, _PerRequest] = {}
    adopted = []
    for module, name in placed():
        if (module, name) not in before:
            hook = module._diffusers_hook.get_hook(name)
            module._diffusers_hook.remove_hook(name, recurse=False)
            if (manager := hook.state_manager) not in managers:
                managers[manager] = _PerRequest(manager, shares, align)
            hook.state_manager = managers[manager]
            compute: Callable[..., Any] = shares.compute
            if hasattr(hook, "_metadata"):  # it is a hook for blocks
                compute = functools.partial(Streams(module).filled, compute)
            hook.fn_ref = SimpleNamespace(original_forward=compute)
            shares.attach(module, functools.partial(hook.new_forward, module))
            adopted.append(hook)
    return adopted
