"""The option `parallel`: how a replica's work and weights are divided among its ranks."""

import math
from itertools import product
from typing import Annotated, Any

from msgspec import Meta, Struct, structs

from ...transport.errors import ConfigError

MAX_RANKS = 256
Degree = Annotated[int, Meta(ge=1, le=MAX_RANKS)]

_SPLIT_FORWARD = "its state is for whole forwards, and each rank runs a part of one"
_SHARDED = "each rank holds a part of the weights"
# Modes, the stage's options that they cannot go with, and why.
_CONFLICTS = (
    (("data", "cfg", "pipeline", "ring", "ulysses"), ("cache",), _SPLIT_FORWARD),
    (("hsdp",), ("cache",), "FSDP changes the blocks' classes, by which it knows them"),
    (("ring",), ("attention",), "it needs a kernel that returns log-sum-exp"),
    (("pipeline", "tensor", "hsdp"), ("offload", "quantization", "compile"), _SHARDED),
)


class Hsdp(Struct, frozen=True, forbid_unknown_fields=True):
    """Hybrid sharded data parallelism, in its long form."""

    shard: Annotated[int, Meta(ge=2, le=MAX_RANKS)]
    """Ranks that hold one copy of the weights between them."""
    replicate: Degree = 1
    """Copies of the weights."""


class DiffusionParallel(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The degree of each parallel mode in a diffusion stage.

    The first six multiply to the number of ranks. `hsdp` and `vae` reuse those ranks, and set the
    number themselves only if the others leave it at one.
    """

    data: Degree = 1
    """Ranks that each take some of a forward's rows. It gains only with as many rows in a step as
    ranks."""
    cfg: Degree = 1
    """Ranks that each take a branch of guidance. It needs a pipeline that puts its branches in one
    forward, as Stable Diffusion's do, and Flux, Qwen-Image and Wan do not."""
    pipeline: Degree = 1
    """Ranks that each take a range of the blocks, about equal in bytes. It needs a transformer
    whose blocks run in sequence."""
    ring: Degree = 1
    """Ranks that each take a range of the tokens, while keys and values circulate. It needs
    diffusers' `_cp_plan`."""
    ulysses: Degree = 1
    """Ranks that each take a range of the tokens, and in attention some of the heads. It needs
    `_cp_plan`, and heads that divide by it."""
    tensor: Degree = 1
    """Ranks that each take a slice of each block's linear layers. It needs diffusers' `_tp_plan`,
    and heads that divide by it times `ulysses`."""
    hsdp: Degree | Hsdp = 1
    """Ranks that each hold a shard of the denoisers' weights, which FSDP2 gathers block by block. A
    number makes as many copies as the ranks allow."""
    vae: Degree = 1
    """Ranks that each decode some of the tiles; it turns `vae_tiling` on. It needs a VAE with
    `tiled_decode`, and a picture larger than a tile."""

    @property
    def grid(self) -> dict[str, int]:
        """The device mesh, outermost first. The modes that communicate most get adjacent ranks."""
        inner = {name: getattr(self, name) for name in ("pipeline", "ring", "ulysses", "tensor")}
        return {"rows": self.data * self.cfg} | inner

    @property
    def ranks(self) -> int:
        shards = self.hsdp if isinstance(self.hsdp, int) else self.hsdp.shard * self.hsdp.replicate
        return next((n for n in (math.prod(self.grid.values()), shards) if n > 1), self.vae)

    @property
    def shard(self) -> int:
        return self.hsdp if isinstance(self.hsdp, int) else self.hsdp.shard

    @property
    def modes(self) -> list[str]:
        return [name for name, degree in structs.asdict(self).items() if degree != 1]

    def check(self, options: Any) -> None:
        """Raise ConfigError if the modes conflict with each other or with the stage's options."""
        ranks, modes = self.ranks, self.modes
        if ranks > MAX_RANKS:
            raise ConfigError(f"parallel: makes {ranks} ranks, over the limit of {MAX_RANKS}")
        copies = self.hsdp.replicate if isinstance(self.hsdp, Hsdp) else ranks // self.shard
        if copies * self.shard != ranks:
            raise ConfigError(
                f"parallel.hsdp: `shard` times `replicate` must be the {ranks} ranks that the "
                "other modes make"
            )
        if self.vae > ranks:
            raise ConfigError(f"parallel.vae: the other modes make only {ranks} ranks")
        for mode, others in (("hsdp", ("tensor", "pipeline")), ("pipeline", ("ulysses", "ring"))):
            if mode in modes and (clashes := [other for other in others if other in modes]):
                raise ConfigError(f"parallel.{mode}: cannot go with `{clashes[0]}`")
        for mode, (conflicting, names, why) in product(modes, _CONFLICTS):
            for option in names if mode in conflicting else ():
                if getattr(options, option):
                    raise ConfigError(f"{option}: cannot go with `parallel.{mode}`: {why}")
        _check_no_device_map(options, ranks)


class TextParallel(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The parallel modes of a text stage. `expert` and `tensor` use the same ranks."""

    tensor: Degree = 1
    """Ranks that each hold some heads with their KV cache, and a slice of the other layers. It
    needs transformers' `base_model_tp_plan`, and heads that divide by it."""
    expert: Degree = 1
    """Ranks that each hold some of a mixture's experts. It needs `base_model_ep_plan`, and experts
    that divide by it."""

    @property
    def ranks(self) -> int:
        return max(self.tensor, self.expert)

    def check(self, options: Any) -> None:
        if min(self.tensor, self.expert) not in (1, self.ranks):
            raise ConfigError("parallel.expert: uses the ranks of `tensor`, so they must be equal")
        if self.ranks > 1 and options.quantization:
            raise ConfigError(f"quantization: cannot go with `parallel`: {_SHARDED}")
        _check_no_device_map(options, self.ranks)


class Ranked:
    """A mixin for options that have a field `parallel`. It derives what follows from that field."""

    __slots__ = ()
    parallel: DiffusionParallel | TextParallel

    @property
    def rank_count(self) -> int:
        return self.parallel.ranks

    @property
    def lora_refusal(self) -> str:
        for mode in ("tensor", "expert", "pipeline"):
            if getattr(self.parallel, mode, 1) > 1:
                advice = "merge it into them first"
                return f"adapters cannot go with `parallel.{mode}`: {_SHARDED}; {advice}"
        return ""


def _check_no_device_map(options: Any, ranks: int) -> None:
    for key in ("device_map", "distributed_config", "parallel_config") if ranks > 1 else ():
        if key in options.load_kwargs:
            raise ConfigError(f"load_kwargs.{key}: `parallel` places the weights already")
