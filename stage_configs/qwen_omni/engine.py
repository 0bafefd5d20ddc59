"""The base class of the three engines. One checkpoint holds all three submodels."""

from typing import Any, TypeVar

import torch
from transformers import AutoConfig
from transformers.utils import cached_file

from omnistage import ConfigError, InvalidRequest
from omnistage.plugin import LOADING, Job, ModelEngine, Ready, weight_bytes

from . import SubmodelOptions

State = TypeVar("State")


class SubmodelEngine(ModelEngine[State]):
    """Loads one submodel, and the speakers that the checkpoint defines."""

    mode = "packed"

    def __init__(self, options: SubmodelOptions, threads: int) -> None:
        super().__init__(options, threads)
        self.options = options
        trusted = self.load_kwargs["trust_remote_code"]
        self.config = AutoConfig.from_pretrained(
            options.model, trust_remote_code=trusted, **self.hub_kwargs
        )
        if (kind := self.config.model_type) != "qwen2_5_omni":
            raise ConfigError(f"model: {options.model} is a {kind} model, not Qwen2.5-Omni")
        file = cached_file(options.model, "spk_dict.pt", **self.hub_kwargs)
        self._speakers = torch.load(file, map_location="cpu", weights_only=True)

    def load(self, kind: Any, name: str, **kwargs: Any) -> Any:
        """Load the submodel `name` into the class `kind`, reading only its own weights."""
        with LOADING:
            model, report = kind.from_pretrained(
                self.options.model,
                config=getattr(self.config, f"{name}_config"),
                dtype=self.dtype or self.config.dtype or "auto",
                output_loading_info=True,
                **kwargs | self.load_kwargs,
            )
        if missing := report["missing_keys"]:  # transformers would leave them random.
            raise ConfigError(
                f"model: it lacks {len(missing)} of the {name}'s weights, such as {min(missing)}"
            )
        self.model = model if "device_map" in self.load_kwargs else model.to(self.device)
        self.ready = Ready(
            self.options.signature(),
            self.mode,
            revision=self.revision,
            weight_bytes=weight_bytes([model]),
            shares_threads=self.device.type == "cpu",
        )
        return self.model

    def speaker(self, name: str) -> Any:
        if name not in self._speakers:
            raise InvalidRequest(f"speaker: {name!r} is not one of {', '.join(self._speakers)}")
        return self._speakers[name]

    def close(self, job: Job[State]) -> None:
        """Do nothing: a request's tensors are freed with its state."""
