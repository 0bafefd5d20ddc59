"""`ulysses` and `ring`: each rank takes a stretch of the tokens, where diffusers' plan says.

diffusers' own attention for this needs an accelerator and, for a ring, lengths that divide."""

import functools
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from diffusers.hooks import HookRegistry, ModelHook
from diffusers.hooks.context_parallel import ContextParallelSplitHook, _get_submodule_by_name
from diffusers.models.attention_dispatch import _AttentionBackendRegistry
from torch import Tensor

from ...ranks.process_group import ProcessGroup
from .ring import ring_attention

_MOST_LAYOUTS = 2**16
Method = TypeVar("Method")
_uncompiled: Callable[[Method], Method] = torch.compiler.disable


class TooShort(Exception):
    """A sequence has fewer tokens than there are ranks."""


class SequenceSplit:
    def __init__(
        self, model: Any, mode: str, team: ProcessGroup, ulysses: ProcessGroup, ring: ProcessGroup
    ) -> None:
        self.mode = mode  # that errors name
        self.usable = True
        self._team, self._ulysses, self._ring = team, ulysses, ring
        self._on = False
        self._course: int = 0  # stands for the forward's lengths and collectives so far
        self._layouts: dict[Hashable, list[list[int]]] = {}
        _take_over_backends()
        for layer in model.modules():
            if hasattr(processor := getattr(layer, "processor", None), "_parallel_config"):
                processor._parallel_config = self  # type: ignore[union-attr]
        for path, plan in model._cp_plan.items():
            found = _get_submodule_by_name(model, path)
            for module in found if isinstance(found, list) else [found]:
                hook = _Split(plan, self) if isinstance(plan, dict) else _Gather(plan, self)
                HookRegistry.check_if_exists_or_initialize(module).register_hook(hook, f"cp {path}")

    @contextmanager
    def splitting(self) -> Iterator[None]:
        self._on, self._course = True, 0
        try:
            yield
        finally:
            self._on = False

    @_uncompiled
    def own_part(self, whole: Tensor, dim: int) -> Tensor:
        if not self._on:
            return whole
        if whole.shape[dim] < self._team.size:
            raise TooShort
        self._course = hash((self._course, whole.shape[dim]))
        return whole.tensor_split(self._team.size, dim)[self._team.rank]

    def _lengths(self, *own: int) -> list[list[int]]:
        """Every rank's. They follow from the lengths that were split, so are asked for once."""
        course = self._course = hash((self._course, -2))
        if course not in self._layouts:
            if len(self._layouts) >= _MOST_LAYOUTS:
                self._layouts.clear()
            self._layouts[course] = torch.stack(self._team.gather(torch.tensor(own)), 1).tolist()
        return self._layouts[course]

    @_uncompiled
    def whole(self, own: Tensor, dim: int) -> Tensor:
        return self._joined(own, dim, self._lengths(own.shape[dim])[0]) if self._on else own

    def _joined(self, own: Tensor, dim: int, lengths: list[int]) -> Tensor:
        shape = list(own.shape)
        shape[dim] = max(lengths)
        padded = own.new_empty(shape)
        padded.narrow(dim, 0, own.shape[dim]).copy_(own)
        each = zip(self._team.gather(padded), lengths, strict=True)
        return torch.cat([part.narrow(dim, 0, length) for part, length in each], dim)

    @_uncompiled
    def attend(self, backend: Callable[..., Tensor], **given: Any) -> Tensor:
        """Of this rank's queries over all ranks' keys: [batch, tokens, heads, dim]."""
        if not self._on:
            return backend(**given)
        if given.get("is_causal"):
            raise NotImplementedError("causal attention is not split")
        team, ring = self._ulysses, self._ring
        query, key, value = (given.pop(name) for name in ("query", "key", "value"))
        queries, keys = self._lengths(query.shape[1], key.shape[1])
        mask = self._whole_mask(given.pop("attn_mask", None), keys)
        near = slice(ring.rank * team.size, (ring.rank + 1) * team.size)
        if team.size > 1:  # from a stretch of all heads to all of the team's tokens of some
            query = _trade(team, query.chunk(team.size, 2), 1, queries[near])
            key, value = (_trade(team, x.chunk(team.size, 2), 1, keys[near]) for x in (key, value))
            if mask is not None and mask.shape[1] > 1:
                mask = mask.chunk(team.size, 1)[team.rank]
        if ring.size > 1:
            blocks = [sum(keys[at : at + team.size]) for at in range(0, len(keys), team.size)]
            output = ring_attention(ring, query, key, value, mask, given.get("scale"), blocks)
        else:
            masked = {} if mask is None else {"attn_mask": mask}
            output = backend(query=query, key=key, value=value, **masked, **given)
        if team.size > 1:
            heads = [output.shape[2]] * team.size
            output = _trade(team, output.split(queries[near], 1), 2, heads)
        return output

    def _whole_mask(self, mask: Tensor | None, keys: list[int]) -> Tensor | None:
        """Some plans split a mask with its keys, and some leave it."""
        if mask is None:
            return None
        mask = mask[:, None, None] if mask.ndim == 2 else mask
        if mask.ndim != 4 or mask.shape[2] > 1:
            raise NotImplementedError("a mask that differs among queries is not split")
        return mask if mask.shape[3] == sum(keys) else self._joined(mask, 3, keys)


def _trade(team: ProcessGroup, parts: tuple[Tensor, ...], dim: int, sizes: list[int]) -> Tensor:
    """Sends each member its part, and joins theirs, which have these sizes along `dim`."""
    own = parts[team.rank].shape
    shapes = [torch.Size([*own[:dim], size, *own[dim + 1 :]]) for size in sizes]
    counts = [shape.numel() for shape in shapes]
    sent = torch.cat([part.reshape(-1) for part in parts])
    got = sent.new_empty(sum(counts))
    dist.all_to_all_single(got, sent, counts, [part.numel() for part in parts], team.group)
    return torch.cat([x.view(s) for x, s in zip(got.split(counts), shapes, strict=True)], dim)


class _Split(ContextParallelSplitHook):  # type: ignore[misc]
    def _prepare_cp_input(self, whole: Tensor, planned: Any) -> Tensor:
        if planned.expected_dims not in (None, whole.ndim):
            return whole
        return self.parallel_config.own_part(whole, planned.split_dim)  # type: ignore[no-any-return]


class _Gather(ModelHook):  # type: ignore[misc]
    def __init__(self, plan: Any, split: SequenceSplit) -> None:
        super().__init__()
        self._plan = plan if isinstance(plan, list | tuple) else [plan]
        self._split = split

    def post_forward(self, module: Any, output: Any) -> Any:
        each = zip([output] if isinstance(output, Tensor) else output, self._plan, strict=True)
        whole = tuple(self._split.whole(x, plan.gather_dim) if plan else x for x, plan in each)
        return whole[0] if isinstance(output, Tensor) else whole


@functools.cache
def _take_over_backends() -> None:
    """A processor hands its `_parallel_config` to the backend, unless it attends to tokens that
    every rank has. So with Ulysses, any backend serves."""

    def split_aware(backend: Callable[..., Tensor]) -> Callable[..., Tensor]:
        def attention(_parallel_config: SequenceSplit | None = None, **given: Any) -> Tensor:
            split = _parallel_config
            return split.attend(backend, **given) if split else backend(**given)

        return attention

    registry = _AttentionBackendRegistry
    for name, backend in registry._backends.items():
        registry._backends[name] = split_aware(backend)
        registry._supported_arg_names[name].add("_parallel_config")
