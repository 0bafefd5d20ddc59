"""The base class of the three engines. One checkpoint holds all three submodels."""

from typing import Any, ClassVar

import torch
import transformers
from torch import Tensor
from transformers.utils import cached_file

from omnistage import ConfigError, InvalidRequest
from omnistage.plugin import GenerateEngine, Generation, Job, Quantizer

from . import SubmodelOptions, TalkerRequest, ThinkerRequest


class SubmodelEngine(GenerateEngine):
    """Serves the submodel `part`. `whole` is the stock model, without its other submodels."""

    family: ClassVar = "Qwen2.5-Omni", "Qwen2_5OmniForConditionalGeneration"
    part: ClassVar[str]
    mode: ClassVar = ""

    def __init__(self, options: SubmodelOptions, threads: int) -> None:
        super().__init__(options, threads)
        self.options, self._stock = options, getattr(transformers, self.family[1])
        config, _ = transformers.PreTrainedConfig.get_config_dict(options.model, **self.hub_kwargs)
        if (kind := config.get("model_type")) != self._stock.config_class.model_type:
            raise ConfigError(f"model: {options.model} is a {kind} model, not {self.family[0]}")
        if not config.get("enable_audio_output", True):
            raise ConfigError(f"model: {options.model} has no talker; serve it in a text stage")
        self._quantizer = Quantizer(options.quantization, config, self.device, self.dtype)
        self.serve(options.signature(), self.mode)
        self._speakers = self.load_speakers()

    def load(self) -> Any:
        kwargs = self._quantizer.load_kwargs | self.load_kwargs
        whole, report = _with_only(self.part, self._stock).from_pretrained(
            self.options.model, dtype=self.dtype or "auto", output_loading_info=True, **kwargs
        )
        if missing := report["missing_keys"]:  # transformers would leave them random.
            lack = f"{len(missing)} of the {self.part}'s weights"
            raise ConfigError(f"model: it lacks {lack}, such as {min(missing)}")
        if self.model is None:  # A later load only lends its weights to the first.
            self.whole = whole
        model = getattr(whole, self.part)
        self._quantizer.quantize(model)
        return model if "device_map" in kwargs else model.to(self.device)

    def load_speakers(self) -> dict[str, Any]:
        file = cached_file(self.options.model, "spk_dict.pt", **self.hub_kwargs)
        return dict(torch.load(file, map_location="cpu", weights_only=True))

    def speaker(self, name: str) -> Any:
        for known, speaker in self._speakers.items():
            if known.lower() == name.lower():
                return speaker
        raise InvalidRequest(f"speaker: {name!r} is not one of {', '.join(self._speakers)}")


def is_media(tokens: Tensor, config: Any) -> Tensor:
    """Return which of the tokens stand for sound, pictures or video."""
    marks = [config.audio_token_id, config.image_token_id, config.video_token_id]
    return torch.isin(tokens, tokens.new_tensor(marks))


def sampling(job: Job[Generation], request: ThinkerRequest | TalkerRequest) -> dict[str, Any]:
    """Return a request's settings for `generate`, and note them as the job's settled parameters."""
    temperature, top_k, top_p = request.temperature, request.top_k, request.top_p
    if temperature is None:
        temperature = 0.0 if top_k is None and top_p is None else 1.0
    drawing = {"temperature": temperature, "top_k": 50 if top_k is None else top_k}
    drawing["top_p"] = top_p or 1.0
    penalty = {"repetition_penalty": request.repetition_penalty}
    job.settled_params = (
        drawing | penalty | {"seed": request.seed, "max_tokens": request.max_tokens}
    )
    settings = penalty | {"max_new_tokens": request.max_tokens, "do_sample": temperature > 0}
    return settings | drawing if temperature else settings


def _with_only(part: str, stock: Any) -> Any:
    """Subclass the whole model to drop its other submodels before any weight is read."""

    def post_init(model: Any) -> None:
        others = [name for name, _ in model.named_children() if name != part]
        for name in others:
            delattr(model, name)
        model._keys_to_ignore_on_load_unexpected = [rf"^{name}\." for name in others]
        stock.post_init(model)

    # Qwen2.5-Omni's own `from_pretrained` cannot return a loading report.
    load = vars(transformers.PreTrainedModel)["from_pretrained"]
    # transformers converts a checkpoint's names only for classes that it takes for its own.
    members = {"__module__": stock.__module__, "post_init": post_init, "from_pretrained": load}
    return type(stock.__name__, (stock,), members)
