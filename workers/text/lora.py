"""Reads a peft adapter into a transformers model."""

import os
from pathlib import Path
from typing import Any

import torch
from peft import PeftConfig, load_peft_weights

from ...stages.lora import PEFT_CONFIG, adapter_file
from ...transport.errors import InvalidRequest
from ..adapters import AdapterLayers, ChangesTheModel
from ..lora import Adapter, refuse_unmatched
from ..weights import places

# Each of these changes the model itself, or needs more of a request than its tokens.
_UNSERVED = ("alora_invocation_tokens", "layer_replication", "trainable_token_indices")
_HARMLESS_STARTS = (True, False, "gaussian", "eva", "orthogonal")


class TextLoader:
    def __init__(self, model: Any) -> None:
        self._model = model

    def load(self, adapter: Adapter, layers: AdapterLayers) -> list[str]:
        source = adapter.source
        if os.path.isabs(source):
            file = adapter_file(Path(source))
            source = str(file.parent)
            if file.stem != "adapter_model" or not (file.parent / PEFT_CONFIG).is_file():
                raise InvalidRequest(f"expected peft's adapter_model.safetensors and {PEFT_CONFIG}")
        config = PeftConfig.from_pretrained(source, **adapter.load_kwargs)
        _check(config)
        stored = load_peft_weights(source, device="cpu", **adapter.load_kwargs)
        weights = self._without_the_models_own(stored)
        unmatched: list[str] = []

        def load() -> None:
            try:
                found = self._model.load_adapter(
                    adapter_name=adapter.id, peft_config=config, adapter_state_dict=weights
                )
            except ValueError as error:
                if "not found in the base model" in str(error):
                    raise refuse_unmatched(list(weights)) from error
                raise
            unmatched.extend(sorted(k.replace(f".{adapter.id}", "") for k in found.unexpected_keys))
            if len(unmatched) >= len(weights):
                raise refuse_unmatched(list(weights))
            if missing := [key.replace(f".{adapter.id}", "") for key in found.missing_keys]:
                raise InvalidRequest(
                    f"its config names layers that it has no weights for: {min(missing)}"
                )

        layers.insert(adapter.id, load, may_change=False)
        return unmatched

    def _without_the_models_own(self, stored: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """peft saves the embeddings beside an adapter that acts on them."""
        own, kept = places({"base_model.model": self._model}), {}
        for key, tensor in stored.items():
            if (
                ".base_layer." not in key
                or (place := own.get(key.replace(".base_layer", ""))) is None
            ):
                kept[key] = tensor
            elif not place.tensor.to("cpu", tensor.dtype).equal(tensor):
                raise ChangesTheModel([key])
        return kept


def _check(config: Any) -> None:
    if config.peft_type != "LORA":
        raise InvalidRequest(f"it is of the type {config.peft_type.value}, not LORA")
    unserved = [name for name in _UNSERVED if getattr(config, name, None)]
    unserved += ["bias"] * (config.bias != "none")
    unserved += ["init_lora_weights"] * (config.init_lora_weights not in _HARMLESS_STARTS)
    if unserved:
        setting = f"{unserved[0]}={getattr(config, unserved[0])!r}"
        raise InvalidRequest(f"with {setting}, it cannot be switched on and off for each request")
