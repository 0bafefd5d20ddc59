"""Checks that the text and task engines share: a checkpoint's weights, and a request's tokens."""

from collections.abc import Collection
from typing import Any

from ...transport.errors import InvalidRequest


def missing_weights(loading_info: dict[str, Any]) -> set[str]:
    """Return the names of the weights that `from_pretrained` filled with random values.

    transformers only logs them. `loading_info` comes from `output_loading_info=True`."""
    return {*loading_info["missing_keys"], *(key for key, *_ in loading_info["mismatched_keys"])}


def describe_missing(model: Any, missing: Collection[str]) -> str:
    name = type(model).__name__
    return f"the checkpoint lacks {len(missing)} weights of {name}, such as {min(missing)}"


def check_token_id(highest: int, vocab_size: int, subject: str) -> None:
    """Refuse a request whose `highest` token id has no embedding. `subject` opens the message.

    On a GPU, an index beyond the embedding table would fail every request in the process."""
    if highest >= vocab_size:
        raise InvalidRequest(
            f"{subject} has the token {highest}, and the model's token ids are below {vocab_size}"
        )
