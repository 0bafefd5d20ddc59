"""Checks that model engines share: a checkpoint's weights, a request's tokens, a config's keys."""

import inspect
from collections.abc import Collection
from typing import Any

from ...transport.errors import ConfigError, InvalidRequest, unknown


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


def parameters(function: Any) -> set[str]:
    """Return the names of a function's parameters, apart from `**kwargs`."""
    found = inspect.signature(function).parameters.values()
    return {each.name for each in found if each.kind is not each.VAR_KEYWORD}


def check_keys(option: str, given: dict[str, Any], function: Any) -> None:
    """Refuse a key that is no named parameter of `function`, whose **kwargs would hide a typo."""
    names = parameters(function)
    for key in given:
        if key not in names:
            raise ConfigError(f"{option}.{key}: {unknown('key', key, names)}")
