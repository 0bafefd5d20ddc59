"""The option `parallel`: how a replica's work and weights are spread over its ranks."""

import math
from typing import Annotated, Any

from msgspec import Meta, Struct, structs

from ...transport.errors import ConfigError

MAX_RANKS = 256
Degree = Annotated[int, Meta(ge=1, le=MAX_RANKS)]

# The options that a mode cannot go with, and why.
_OWN_ROWS = "its state is for whole forwards, and each rank runs a part of one"
_CUT = "each rank holds a part of the weights"
_CUTTING = dict.fromkeys(("offload", "quantization", "compile"), _CUT)
_CONFLICTS = {
    "data": {"cache": _OWN_ROWS},
    "cfg": {"cache": _OWN_ROWS},
    "ulysses": {"cache": _OWN_ROWS},
    "ring": {"cache": _OWN_ROWS, "attention": "it needs a kernel that returns log-sum-exp"},
    "pipeline": {"cache": _OWN_ROWS, **_CUTTING},
    "tensor": _CUTTING,
    "hsdp": {"cache": "FSDP changes the blocks' classes, by which it knows them", **_CUTTING},
}


class Hsdp(Struct, frozen=True, forbid_unknown_fields=True):
    shard: Annotated[int, Meta(ge=2, le=MAX_RANKS)]
    """Ranks that hold one copy of the weights between them."""
    replicate: Degree = 1
    """Copies of the weights."""


class DiffusionParallel(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The first six multiply. `hsdp` and `vae` use the same ranks, or make some if there is one."""

    data: Degree = 1
    """Ranks that each take some of a forward's rows. It gains only with as many rows in a step as
    ranks."""
    cfg: Degree = 1
    """Ranks that each take a branch of guidance. It needs a pipeline that puts its branches in one
    forward, as Stable Diffusion's do, and Flux, Qwen-Image and Wan do not."""
    pipeline: Degree = 1
    """Ranks that each take a stretch of the blocks, about equal in bytes. It needs a transformer
    with a line of blocks."""
    ring: Degree = 1
    """Ranks that each take a stretch of the tokens, while keys and values go round. It needs
    diffusers' `_cp_plan`."""
    ulysses: Degree = 1
    """Ranks that each take a stretch of the tokens, and in attention some of the heads. It needs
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
        """Outermost first: the modes that talk most get neighbouring ranks."""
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
        for a, others in (("hsdp", ("tensor", "pipeline")), ("pipeline", ("ulysses", "ring"))):
            for b in others if a in modes else ():
                if b in modes:
                    raise ConfigError(f"parallel.{a}: cannot go with `{b}`")
        for mode in modes:
            for option, why in _CONFLICTS.get(mode, {}).items():
                if getattr(options, option):
                    raise ConfigError(f"{option}: cannot go with `parallel.{mode}`: {why}")
        _check_placed_by_us(options, ranks)


class TextParallel(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Both use the same ranks: `expert` for the experts, `tensor` for the other layers."""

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
        _check_placed_by_us(options, self.ranks)


class Ranked:
    """What follows from `parallel`, for the options of a stage type that declares it."""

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
                return f"adapters cannot go with `parallel.{mode}`: {_CUT}; {advice}"
        return ""


def _check_placed_by_us(options: Any, ranks: int) -> None:
    for key in ("device_map", "distributed_config", "parallel_config") if ranks > 1 else ():
        if key in options.load_kwargs:
            raise ConfigError(f"load_kwargs.{key}: `parallel` places the weights already")
