"""Tensor and expert parallelism, by transformers' plans. Each rank loads only its own shard."""

from typing import Any

from transformers import AutoConfig
from transformers.distributed import DistributedConfig

from ...stages.types.text import TextOptions
from ...transport.errors import ConfigError

_EXPERTS = ("num_local_experts", "num_experts", "n_routed_experts")


def distributed_config(options: TextOptions, hub: dict[str, Any]) -> Any:
    """Check that the model can be split as the options ask, and return the config for that."""
    parallel = options.parallel
    config = AutoConfig.from_pretrained(options.model, **hub).get_text_config()
    counts = {
        "tensor": ("attention heads", getattr(config, "num_attention_heads", None)),
        "expert": ("experts", next(filter(None, (getattr(config, n, 0) for n in _EXPERTS)), None)),
    }
    for mode, plan in (("tensor", "base_model_tp_plan"), ("expert", "base_model_ep_plan")):
        if (degree := getattr(parallel, mode)) > 1:
            if not getattr(config, plan, None):
                raise ConfigError(
                    f"parallel.{mode}: transformers has no `{plan}` for {config.model_type!r}"
                )
            _check_divides(mode, degree, *counts[mode])
    if parallel.tensor > 1:  # Some plans copy the KV heads to all ranks. `colwise` splits them.
        shared = getattr(config, "num_key_value_heads", None)
        plans = config.base_model_tp_plan.items()
        if any(path.endswith("k_proj") and style == "colwise" for path, style in plans):
            _check_divides("tensor", parallel.tensor, "key and value heads", shared)
    dense: Any = None if parallel.tensor > 1 else {}  # None means the model's own plan.
    return DistributedConfig(tp_size=parallel.ranks, tp_plan=dense, ep_size=parallel.expert)


def _check_divides(mode: str, degree: int, what: str, count: Any) -> None:
    if isinstance(count, int) and count % degree:
        raise ConfigError(
            f"parallel.{mode}: the model has {count} {what}, which cannot be split {degree} ways"
        )
