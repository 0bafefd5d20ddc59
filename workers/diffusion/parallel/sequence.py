"""Sequence parallelism (`ulysses`, `ring`): each rank takes a range of the tokens.

The tokens are split and gathered where diffusers' `_cp_plan` says. The attention is ours, because
diffusers' own needs an accelerator and, for a ring, lengths that divide evenly."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from diffusers.hooks import HookRegistry
from diffusers.hooks.context_parallel import ContextParallelSplitHook, _get_submodule_by_name
from diffusers.models.attention_dispatch import _AttentionBackendRegistry
from torch import Tensor

from ...model.wrapping import Function, wrap_method
from ...ranks.process_group import ProcessGroup
from .ring import ring_attention

_MAX_CACHED_LENGTHS = 2**16
Method = TypeVar("Method")
_uncompiled: Callable[[Method], Method] = torch.compiler.disable


class TooShort(Exception):
    """A sequence has fewer tokens than there are ranks."""


class SequenceSplit:
    """Hooks one model so that, within `splitting`, it runs on this rank's tokens.

    `groups` are all ranks that share a sequence, and this rank's Ulysses and ring groups among
    them. `mode` is the option that error messages name."""

    def __init__(self, model: Any, mode: str, groups: Sequence[ProcessGroup]) -> None:
        self.mode = mode
        self.usable = True
        self._group, self._ulysses, self._ring = groups
        self._active = False
        self._history = 0  # A hash of the forward's split lengths and collectives so far.
        self._known_lengths: dict[int, list[list[int]]] = {}
        _patch_backends()
        for layer in model.modules():
            if hasattr(processor := getattr(layer, "processor", None), "_parallel_config"):
                processor._parallel_config = self  # type: ignore[union-attr]
        for path, plan in model._cp_plan.items():
            found = _get_submodule_by_name(model, path)
            for module in found if isinstance(found, list) else [found]:
                if isinstance(plan, dict):
                    hooks = HookRegistry.check_if_exists_or_initialize(module)
                    hooks.register_hook(_Split(plan, self), f"cp {path}")
                else:
                    wrap_method(module, "forward", functools.partial(self._gathering, plan))

    def _gathering(self, plan: Any, forward: Function, /, *args: Any, **kwargs: Any) -> Any:
        """Run a module, and gather the outputs that `plan` names."""
        output, plans = forward(*args, **kwargs), plan if isinstance(plan, list | tuple) else [plan]
        pairs = zip([output] if isinstance(output, Tensor) else output, plans, strict=True)
        full = tuple(self.gather(x, each.gather_dim) if each else x for x, each in pairs)
        return full[0] if isinstance(output, Tensor) else full

    @contextmanager
    def splitting(self) -> Iterator[None]:
        self._active, self._history = True, 0
        try:
            yield
        finally:
            self._active = False

    @_uncompiled
    def shard(self, full: Tensor, dim: int) -> Tensor:
        """Return this rank's range of the tokens."""
        if not self._active:
            return full
        if full.shape[dim] < self._group.size:
            raise TooShort
        self._history = hash((self._history, full.shape[dim]))
        return full.tensor_split(self._group.size, dim)[self._group.rank]

    @_uncompiled
    def gather(self, own: Tensor, dim: int) -> Tensor:
        """Reverse `shard`."""
        return self._concat(own, dim, self._lengths(own.shape[dim])[0]) if self._active else own

    def _lengths(self, *own: int) -> list[list[int]]:
        """For each of this rank's lengths, return that of every rank.

        They follow from the lengths that were split so far, so the ranks exchange them only once.
        """
        key = self._history = hash((self._history, -2))
        if key not in self._known_lengths:
            if len(self._known_lengths) >= _MAX_CACHED_LENGTHS:
                self._known_lengths.clear()
            lengths = self._group.all_gather(torch.tensor(own))
            self._known_lengths[key] = torch.stack(lengths, 1).tolist()
        return self._known_lengths[key]

    def _concat(self, own: Tensor, dim: int, lengths: list[int]) -> Tensor:
        """Concatenate all ranks' tensors, whose `lengths` along `dim` may differ."""
        shape = list(own.shape)
        shape[dim] = max(lengths)
        padded = own.new_empty(shape)
        padded.narrow(dim, 0, own.shape[dim]).copy_(own)
        shards = zip(self._group.all_gather(padded), lengths, strict=True)
        return torch.cat([shard.narrow(dim, 0, length) for shard, length in shards], dim)

    @_uncompiled
    def attend(self, backend: Callable[..., Tensor], **given: Any) -> Tensor:
        """Attend from this rank's queries to all ranks' keys, in [batch, tokens, heads, dim]."""
        if not self._active:
            return backend(**given)
        if given.get("is_causal"):
            raise NotImplementedError("causal attention is not split")
        ulysses, ring, ways = self._ulysses, self._ring, self._ulysses.size
        query, key, value = (given.pop(name) for name in ("query", "key", "value"))
        queries, keys = self._lengths(query.shape[1], key.shape[1])
        mask = self._full_mask(given.pop("attn_mask", None), keys)
        peers = slice(ring.rank * ways, (ring.rank + 1) * ways)  # This rank's Ulysses group.
        if ways > 1:  # Trade some tokens of all heads for all the group's tokens of some heads.
            query = _all_to_all(ulysses, query.chunk(ways, 2), 1, queries[peers])
            key = _all_to_all(ulysses, key.chunk(ways, 2), 1, keys[peers])
            value = _all_to_all(ulysses, value.chunk(ways, 2), 1, keys[peers])
            if mask is not None and mask.shape[1] > 1:
                mask = mask.chunk(ways, 1)[ulysses.rank]
        if ring.size > 1:
            lengths = [sum(keys[start : start + ways]) for start in range(0, len(keys), ways)]
            qkv, scale = [query, key, value], given.get("scale")
            output = ring_attention(ring, qkv, mask=mask, scale=scale, lengths=lengths)
        else:
            masked = {} if mask is None else {"attn_mask": mask}
            output = backend(query=query, key=key, value=value, **masked, **given)
        if ways > 1:
            heads = [output.shape[2]] * ways
            output = _all_to_all(ulysses, output.split(queries[peers], 1), 2, heads)
        return output

    def _full_mask(self, mask: Tensor | None, keys: list[int]) -> Tensor | None:
        """Return the mask over all keys. Some plans split it with the keys, and some do not."""
        if mask is None:
            return None
        mask = mask[:, None, None] if mask.ndim == 2 else mask
        if mask.ndim != 4 or mask.shape[2] > 1:
            raise NotImplementedError("a mask that differs among queries is not split")
        return mask if mask.shape[3] == sum(keys) else self._concat(mask, 3, keys)


def _all_to_all(group: ProcessGroup, sent: Sequence[Tensor], dim: int, sizes: list[int]) -> Tensor:
    """Send each member its chunk, and concatenate theirs, which have these sizes along `dim`."""
    own = sent[group.rank].shape
    shapes = [torch.Size([*own[:dim], size, *own[dim + 1 :]]) for size in sizes]
    counts = [shape.numel() for shape in shapes]
    flat = torch.cat([chunk.reshape(-1) for chunk in sent])
    got = flat.new_empty(sum(counts))
    dist.all_to_all_single(got, flat, counts, [chunk.numel() for chunk in sent], group.group)
    return torch.cat([x.view(s) for x, s in zip(got.split(counts), shapes, strict=True)], dim)


class _Split(ContextParallelSplitHook):  # type: ignore[misc]
    """diffusers' hook for a plan's inputs, with our split. `parallel_config` is a SequenceSplit."""

    def _prepare_cp_input(self, full: Tensor, plan: Any) -> Any:
        if plan.expected_dims not in (None, full.ndim):
            return full
        return self.parallel_config.shard(full, plan.split_dim)


@functools.cache
def _patch_backends() -> None:
    """Make every attention backend go through `SequenceSplit.attend`, so that Ulysses can use any.

    A processor passes its `_parallel_config` to the backend, unless it attends to tokens that every
    rank has."""
    registry = _AttentionBackendRegistry
    for name, backend in registry._backends.items():
        registry._backends[name] = functools.partial(_attention, backend)
        registry._supported_arg_names[name].add("_parallel_config")


def _attention(backend: Callable[..., Tensor], _parallel_config: Any = None, **given: Any) -> Any:
    return _parallel_config.attend(backend, **given) if _parallel_config else backend(**given)
