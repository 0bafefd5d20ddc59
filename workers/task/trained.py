"""Refuses a model that would run on random weights, which transformers only logs."""

import re
from typing import Any

from ...transport.errors import ConfigError

# Only training reads these.
_UNREAD = re.compile(r"masked_spec_embed$|mask_token$")
_POOLER = re.compile(r"(^|\.)pooler\.")


def check_head(model: Any, saved: list[str], task: str) -> None:
    """`saved` are the classes that the checkpoint names. Another task's head may fit by chance."""
    head = type(model).__name__.rpartition("For")[2]
    if saved and head.endswith(("Classification", "CTC")) and head not in " ".join(saved):
        raise ConfigError(f"task: the model is a {saved[0]}, which was not trained for {task}")


def check_weights(model: Any, source: str, load_kwargs: dict[str, Any], task: str) -> bool:
    """Returns whether the model's pooler is random, which matters only to a request for it."""
    # A pipeline drops the loading report. This flag spares most models a second load.
    unsure = {n for n, w in model.named_parameters() if not getattr(w, "_is_hf_initialized", False)}
    unsure = {name for name in unsure if not _UNREAD.search(name)}
    pooler = set(filter(_POOLER.search, unsure)) if task.endswith("feature-extraction") else set()
    if unsure <= pooler:
        return bool(pooler)
    placing = ("device_map", "max_memory", "quantization_config")
    plain = {key: value for key, value in load_kwargs.items() if key not in placing}
    _, report = type(model).from_pretrained(source, output_loading_info=True, **plain)
    random = unsure & {*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])}
    if missing := random - pooler:
        raise ConfigError(
            f"task: for {task}, the checkpoint lacks {len(missing)} weights of "
            f"{type(model).__name__}, such as {min(missing)}"
        )
    return bool(random)
