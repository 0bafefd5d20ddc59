"""Makes the stock loaders fetch a model's files and build the model, without reading its weights.

Only the loaders know which of a repository's files a model needs, so `fetch.py` runs them."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, cast
from unittest.mock import patch

import numpy as np
import torch
from diffusers import ModelMixin
from diffusers.loaders import single_file_model, single_file_utils
from diffusers.models import modeling_utils as diffusers_loading
from transformers import PreTrainedModel
from transformers import modeling_utils as transformers_loading
from transformers.utils.loading_report import LoadStateDictInfo


class _ModelRan(BaseException):
    """A model without weights was called. Engines catch an `Exception` of a trial run."""


@contextmanager
def until_a_model_runs() -> Iterator[None]:
    """Give the models that the block loads no weights, and leave the block when one is called."""
    replacements: list[tuple[object, str, object]] = [
        (PreTrainedModel, "_load_pretrained_model", staticmethod(_for_transformers)),
        (ModelMixin, "_load_pretrained_model", staticmethod(_for_diffusers)),
        (single_file_model, "load_model_dict_into_meta", _hollow),
        (single_file_utils, "load_model_dict_into_meta", _hollow),
        (diffusers_loading, "load_state_dict", lambda *_, **__: {}),
        # A cast would fill the memory.
        (torch.nn.Module, "_apply", lambda module, *_, **__: module),
        # A quantized checkpoint's back end may refuse a machine without a GPU.
        (diffusers_loading.DiffusersAutoQuantizer, "from_config", lambda *_, **__: None),
        (
            transformers_loading,
            "get_hf_quantizer",
            _only_gguf(transformers_loading.get_hf_quantizer),
        ),
    ]
    with ExitStack() as stack:
        for owner, name, replacement in replacements:
            stack.enter_context(patch.object(owner, name, replacement))
        try:
            yield
        except _ModelRan:
            return


def _for_transformers(model: torch.nn.Module, *_: Any, **__: Any) -> tuple[Any, None]:
    _hollow(model)
    return LoadStateDictInfo(set(), set(), set(), [], {}, set()), None


def _for_diffusers(model: torch.nn.Module, *_: Any, **__: Any) -> tuple[Any, ...]:
    _hollow(model)
    return model, [], [], [], None, []


def _only_gguf(stock: Callable[..., Any]) -> Callable[..., Any]:
    """transformers reads a GGUF file through its quantizer, so that one has to stay."""

    def get_quantizer(config: Any, asked: Any, device_map: Any, *rest: Any, **kwargs: Any) -> Any:
        if kwargs.get("gguf_file"):
            return stock(config, asked, device_map, *rest, **kwargs)
        return None, config, None

    return get_quantizer


def _hollow(model: torch.nn.Module, *_: Any, **__: Any) -> None:
    """Replace the model's meta tensors with zeros, which take no memory until they are written."""
    for path, module in model.named_modules():
        own = [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]
        for name, tensor in own:
            if tensor.is_meta:
                setattr(module, name, _zeros_like(tensor))
        if "parametrizations" not in path:  # Those are called whenever a weight is looked at.
            module.register_forward_pre_hook(_stop)


def _zeros_like(tensor: torch.Tensor) -> torch.Tensor:
    pages = torch.from_numpy(np.zeros(max(tensor.nbytes, 16), np.uint8))  # torch's would be filled.
    zeros: Any = pages.view(tensor.dtype)[: tensor.numel()].view(tensor.shape)
    if isinstance(tensor, torch.nn.Parameter):
        zeros = torch.nn.Parameter(zeros, requires_grad=False)
    zeros._is_hf_initialized = True  # Or transformers would fill it with random values.
    return cast(torch.Tensor, zeros)


def _stop(*_: Any) -> None:
    raise _ModelRan
