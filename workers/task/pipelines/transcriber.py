"""Transcribes with a model whose processor writes the request, such as Voxtral or Qwen3-ASR."""

import inspect
import math
from typing import Any

import torch

from ...model.checks import parameters
from .declared import Declared, cut_short

# What the pipeline gives to `apply_transcription_request` itself.
_OWN = {"audio", "tokenize", "model_id", "sampling_rate", "format"}
# The options of `decode` that leave only the spoken words, for processors that have them.
_WORDS_ONLY = {"return_format": "transcription_only", "strip_prefix": True}
_LEAST_TOKENS, _TOKENS_A_SECOND = 256, 12  # The default limit, which fast speech stays under.


class Transcriber(Declared):
    """Gives what the speech recognition pipeline gives: a mapping with the `text`."""

    type = "prompted"  # The stock pipeline's kind of model, which decides about long clips.

    def __init__(self, model: Any, processor: Any) -> None:
        self.model, self.processor, self.schemas = model, processor, {}
        self.tokenizer, self.feature_extractor = processor.tokenizer, processor.feature_extractor
        found = inspect.signature(processor.apply_transcription_request).parameters
        self.takes = tuple(parameters(processor.apply_transcription_request) - _OWN)
        required = (name for name in self.takes if found[name].default is inspect.Parameter.empty)
        self.needs = ("audio", *required)
        # With any of these, the transcript is not simply the text of the tokens.
        self.parsing = {k: v for k, v in _WORDS_ONLY.items() if k in parameters(processor.decode)}

    @torch.no_grad()
    def __call__(self, **named: Any) -> dict[str, Any]:
        audio, settings = named.pop("audio"), named.pop("generate_kwargs")
        rate = self.feature_extractor.sampling_rate
        request = self.processor.apply_transcription_request
        if "model_id" in parameters(request):  # Voxtral writes the clip to a file in memory.
            named |= {"model_id": self.model.name_or_path, "sampling_rate": rate, "format": ["wav"]}
        inputs = request([audio], **named).to(self.model.device, self.model.dtype)
        most = None
        if not settings.keys() & {"max_new_tokens", "max_length"}:
            most = _LEAST_TOKENS + math.ceil(_TOKENS_A_SECOND * len(audio) / rate)
            settings["max_new_tokens"] = most = self.model.generation_config.max_new_tokens or most
        tokens = self.model.generate(**inputs, **settings | {"return_dict_in_generate": False})
        prompt = inputs.get("decoder_input_ids", inputs.get("input_ids"))
        tokens = tokens[:1, 0 if prompt is None else prompt.shape[1] :]
        (text,) = self.processor.decode(tokens, skip_special_tokens=True, **self.parsing)
        return {"text": text} | (cut_short("transcript") if tokens.shape[1] == most else {})
