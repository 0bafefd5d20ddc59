"""Loads a task pipeline, and refuses a model that would run on random weights.

transformers only logs that a checkpoint lacks weights, and then gives plausible nonsense.
"""

import re
from typing import Any

from transformers import pipeline

from ...stages.types.task import task_of
from ...transport.errors import ConfigError
from ..model.checks import describe_missing, missing_weights

_TRAINING_ONLY = re.compile(r"masked_spec_embed$|mask_token$")
_POOLER = re.compile(r"(^|\.)pooler\.")


def inferred_task(config: dict[str, Any]) -> str:
    """Return the task that the class in a model's config.json was trained for."""
    (name, *_) = config.get("architectures") or ["this model"]
    if task := task_of(config):
        return task
    if name.endswith("Model") and "LMHead" not in name and "vocab_size" in config:
        return "feature-extraction"
    raise ConfigError(f"task: cannot be inferred for {name}; set the stage's `task`")


def load_pipeline(
    task: Any, source: str, load_kwargs: dict[str, Any], *, device: Any, dtype: Any
) -> Any:
    """Build the stock pipeline. `pipeline` takes some of `load_kwargs` itself."""
    rest = dict(load_kwargs)
    own = {k: rest.pop(k) for k in ("revision", "token", "trust_remote_code") if k in rest}
    device = None if "device_map" in rest else device
    return pipeline(task, source, device=device, dtype=dtype or "auto", model_kwargs=rest, **own)


def check_head(model: Any, saved: list[str], task: str) -> None:
    """Refuse a head that is not among the checkpoint's `saved` classes, even if its weights fit."""
    head = type(model).__name__.rpartition("For")[2]
    if saved and head.endswith(("Classification", "CTC")) and head not in " ".join(saved):
        raise ConfigError(f"task: the model is a {saved[0]}, which was not trained for {task}")


def check_weights(model: Any, source: str, load_kwargs: dict[str, Any], task: str) -> bool:
    """Refuse a checkpoint that lacks weights which `task` reads.

    Returns whether the model's pooler is random, which matters only to a request that uses it."""
    # A pipeline drops the loading report, so getting one takes a second load. This flag on the
    # weights spares most models that.
    unsure = {n for n, w in model.named_parameters() if not getattr(w, "_is_hf_initialized", False)}
    unsure = {name for name in unsure if not _TRAINING_ONLY.search(name)}
    pooler = set(filter(_POOLER.search, unsure)) if task.endswith("feature-extraction") else set()
    if unsure <= pooler:
        return bool(pooler)
    placing = ("device_map", "max_memory", "quantization_config")
    plain = {key: value for key, value in load_kwargs.items() if key not in placing}
    _, report = type(model).from_pretrained(source, output_loading_info=True, **plain)
    random = unsure & missing_weights(report)
    if missing := random - pooler:
        raise ConfigError(f"task: for {task}, {describe_missing(model, missing)}")
    return bool(random)
