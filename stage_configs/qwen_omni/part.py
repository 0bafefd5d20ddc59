"""Loads one of the model's three parts from the checkpoint that holds them all."""

from typing import Any, TypeVar

import torch
from transformers import AutoConfig
from transformers.utils import cached_file

from omnistage import ConfigError, InvalidRequest
from omnistage.plugin import LOADING, Job, ModelEngine, Ready, weight_bytes

from . import PartOptions

State = TypeVar("State")


class Part(ModelEngine[State]):
    def __init__(self, options: PartOptions, threads: int, mode: str) -> None:
        super().__init__(options, threads)
        self.options, self._mode = options, mode
        self.config = AutoConfig.from_pretrained(
            options.model,
            trust_remote_code=self.load_kwargs["trust_remote_code"],
            **self.hub_kwargs,
        )
        if (kind := self.config.model_type) != "qwen2_5_omni":
            raise ConfigError(f"model: {options.model} is a {kind} model, not Qwen2.5-Omni")
        file = cached_file(options.model, "spk_dict.pt", **self.hub_kwargs)
        self._speakers = torch.load(file, map_location="cpu", weights_only=True)

    def load(self, kind: Any, name: str, **kwargs: Any) -> Any:
        """Reads only the weights under `name`."""
        with LOADING:
            model, report = kind.from_pretrained(
                self.options.model,
                config=getattr(self.config, f"{name}_config"),
                dtype=self.dtype or self.config.dtype or "auto",
                output_loading_info=True,
                **kwargs | self.load_kwargs,
            )
        if missing := report["missing_keys"]:  # they would be left random
            raise ConfigError(
                f"model: it lacks {len(missing)} of the {name}'s weights, such as {min(missing)}"
            )
        self.model = model if "device_map" in self.load_kwargs else model.to(self.device)
        self.ready = Ready(
            self.options.signature(),
            self._mode,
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
        """A request's tensors go with its state."""
