"""Loads a peft LoRA adapter into a transformers model."""

import os
from pathlib import Path
from typing import Any

from peft import (
    NoMatchingPeftModuleError,
    PeftConfig,
    inject_adapter_in_model,
    load_peft_weights,
    set_peft_model_state_dict,
)
from torch import Tensor

from ...stages.options.lora import PEFT_CONFIG, adapter_file
from ...transport.errors import InvalidRequest, listed
from ..model.control.adapters import AdapterLayers, ChangesTheModel
from ..model.control.lora import Adapter, refuse_unmatched

# Each of these changes the model itself, or needs more of a request than its tokens.
_UNSERVED = ("alora_invocation_tokens", "layer_replication", "trainable_token_indices")
# Other initialisations, such as PiSSA, rewrite the base weights.
_HARMLESS_INITS = (True, False, "gaussian", "eva", "orthogonal")


def load_adapter(model: Any, adapter: Adapter, layers: AdapterLayers) -> list[str]:
    """Load the adapter, and return those of its keys that match no layer."""
    source = adapter.source
    if os.path.isabs(source):
        file = adapter_file(Path(source))
        source = str(file.parent)
        if file.stem != "adapter_model" or not (file.parent / PEFT_CONFIG).is_file():
            raise InvalidRequest(f"expected peft's adapter_model.safetensors and {PEFT_CONFIG}")
    config = PeftConfig.from_pretrained(source, **adapter.load_kwargs)
    _check(config)
    stored = load_peft_weights(source, device="cpu", **adapter.load_kwargs)
    weights = {key.removeprefix("base_model.model."): value for key, value in stored.items()}
    unmatched: list[str] = []

    def load() -> None:
        try:
            inject_adapter_in_model(config, model, adapter.id)
        except NoMatchingPeftModuleError as error:
            raise refuse_unmatched(list(weights)) from error
        own = _without_base_weights(model, weights)
        found = set_peft_model_state_dict(model, own, adapter.id)
        unmatched.extend(sorted(k.replace(f".{adapter.id}", "") for k in found.unexpected_keys))
        if len(unmatched) >= len(own):
            raise refuse_unmatched(list(own))
        if missing := sorted(key for key in found.missing_keys if adapter.id in key):
            raise InvalidRequest(f"it has no weights for {listed(missing)}")

    layers.insert(adapter.id, load, may_change=False)
    return unmatched


def _without_base_weights(model: Any, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """Drop the base embeddings that peft saves beside an adapter, and would load over ours."""
    own = model.state_dict()
    for key in weights.keys() & own.keys():
        if not own[key].cpu().equal(weights[key].to(own[key].dtype)):
            raise ChangesTheModel([key])
    return {key: value for key, value in weights.items() if key not in own}


def _check(config: Any) -> None:
    """Refuse a peft config whose adapter cannot be switched for each request."""
    if config.peft_type != "LORA":
        raise InvalidRequest(f"it is of the type {config.peft_type.value}, not LORA")
    unserved = [name for name in _UNSERVED if getattr(config, name, None)]
    unserved += ["bias"] * (config.bias != "none")
    unserved += ["init_lora_weights"] * (config.init_lora_weights not in _HARMLESS_INITS)
    if unserved:
        setting = f"{unserved[0]}={getattr(config, unserved[0])!r}"
        raise InvalidRequest(f"with {setting}, it cannot be switched on and off for each request")
