"""Finds a transformer's blocks, and the tokens that pass from one block to the next.

Step caches skip blocks, compilation compiles them, and pipeline parallelism divides them.
"""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from diffusers.hooks._common import _ALL_TRANSFORMER_BLOCK_IDENTIFIERS
from diffusers.hooks._helpers import TransformerBlockMetadata, TransformerBlockRegistry

from ...transport.errors import ConfigError


def skippable(denoisers: dict[str, Any]) -> dict[str, Any]:
    """Leave out ControlNets: each of their blocks gives an output, so none can be skipped."""
    return {name: model for name, model in denoisers.items() if "controlnet" not in name}


def block_lists(model: Any) -> list[list[Any]]:
    """Return a transformer's lists of blocks in the order in which they run. A UNet has none."""
    return [
        list(child)
        for name, child in model.named_children()
        if name in _ALL_TRANSFORMER_BLOCK_IDENTIFIERS and isinstance(child, torch.nn.ModuleList)
    ]


def blocks_of(model: Any) -> list[Any]:
    return [block for each in block_lists(model) for block in each]


class Streams:
    """Knows where a kind of block takes and returns its streams: image tokens, and perhaps text.

    Raises `ConfigError` in the name of `option` if diffusers does not describe the block."""

    def __init__(self, block: Any, option: str = "cache") -> None:
        signature = inspect.signature(type(block).forward)
        self._names = list(signature.parameters)[1:]
        try:
            known = TransformerBlockRegistry.get(type(block))
        except ValueError:  # A block that returns a single tensor needs no description.
            if signature.return_annotation not in (torch.Tensor, "torch.Tensor"):
                raise ConfigError(
                    f"{option}: diffusers does not know what a {type(block).__name__} returns"
                ) from None
            known = TransformerBlockMetadata(0, None, hidden_states_argument_name=self._names[0])
            TransformerBlockRegistry.register(type(block), known)
        image = known.hidden_states_argument_name
        # diffusers' hooks look for `hidden_states` even in blocks that call it `x`.
        known._cached_parameter_indices = {image: 0} | {n: i for i, n in enumerate(self._names)}
        # Maps each stream's argument to its index in the block's output.
        self._indices = {image if image in self._names else self._names[0]: 0}
        if (text := known.return_encoder_hidden_states_index) is not None:
            self._indices = {
                image: known.return_hidden_states_index,
                known.encoder_hidden_states_argument_name: text,
            }

    def given(self, args: Any, kwargs: Any) -> list[Any]:
        """Return the streams among a call's arguments."""
        arguments = dict(zip(self._names, args, strict=False)) | kwargs
        return [arguments[name] for name in self._indices]

    def replaced(self, args: Any, kwargs: Any, streams: list[Any]) -> dict[str, Any]:
        """Return a call's arguments by name, with `streams` instead of those it was `given`."""
        others = dict(zip(self._indices, streams, strict=True))
        return dict(zip(self._names, args, strict=False)) | dict(kwargs) | others

    def returned(self, output: Any) -> list[Any]:
        """Return the streams in a block's output, in the order of `given`."""
        return [output[i] for i in self._indices.values()] if len(self._indices) > 1 else [output]

    def filled(self, compute: Callable[[], Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call `compute`, and put the input in place of any stream that it returns as None.

        A last block may drop its text tokens, and diffusers' hooks would subtract from None."""
        output = compute()
        if isinstance(output, tuple) and any(part is None for part in output):
            pairs = zip(self.returned(output), self.given(args, kwargs), strict=True)
            return self.output([old if new is None else new for new, old in pairs])
        return output

    def output(self, streams: list[Any]) -> Any:
        """Arrange streams as the block returns them."""
        return tuple(self.returned(streams)) if len(streams) > 1 else streams[0]
