"""Answers a conversation with text, and with speech or pictures, from one model."""

from typing import Any

import torch
from PIL import Image
from transformers import StoppingCriteria

from ...runtime.finite import require_finite
from .declared import Declared, check_marks, chosen_voice, cut_short, voice_schema

_MAX_NEW_TOKENS = 1024  # For text. It is also the default of Qwen's omni models.
_MAX_CODES = 4096  # Their default for speech.
_SHORTEST_S = 0.05  # A shorter clip makes no token.
# Qwen2.5-Omni speaks properly only after the system prompt that it was trained with.
_SYSTEM = {
    "qwen2_5_omni": "You are Qwen, a virtual human developed by the Qwen Team, Alibaba Group, "
    "capable of perceiving auditory and visual inputs, as well as generating text and speech."
}


class Answering(Declared):
    """Turns a request into a conversation, and generated tokens into an answer."""

    def __init__(self, model: Any, processor: Any, modes: list[str]) -> None:
        self.model, self.processor, self.tokenizer = model, processor, processor.tokenizer
        self.feature_extractor: Any = getattr(processor, "feature_extractor", None)
        self.takes = ("text", "messages", "image", "images", "generation_mode", "max_tokens")
        self.takes += ("audio",) * (self.feature_extractor is not None)
        self.schemas = {"generation_mode": {"enum": modes}}
        self._modes = modes
        self.system = _SYSTEM.get(model.config.model_type)

    def _mode(self, named: dict[str, Any], default: str) -> str:
        if (mode := named.get("generation_mode", default)) not in self._modes:
            raise ValueError(f"generation_mode: expected {' or '.join(self._modes)}, got {mode!r}")
        return str(mode)

    def _settings(self, named: dict[str, Any]) -> dict[str, Any]:
        """Return the settings, in which `temperature` and `max_tokens` act as in a chat API."""
        settings: dict[str, Any] = named["generate_kwargs"]
        if "max_tokens" in named:
            settings["max_new_tokens"] = named["max_tokens"]
        if settings.get("temperature") == 0:
            del settings["temperature"]
            settings["do_sample"] = False
        elif settings.keys() & {"temperature", "top_p", "top_k"}:
            settings.setdefault("do_sample", True)
        return settings

    def _conversation(self, named: dict[str, Any]) -> list[dict[str, Any]]:
        """Return the messages, with the request's own pictures and sound in the last."""
        if "messages" in named and "text" in named:
            raise ValueError("messages: cannot go with `text`")
        *earlier, last = named.get("messages") or [{"role": "user", "content": []}]
        images = [named["image"]] if "image" in named else []
        parts = [{"type": "image", "image": each} for each in (*images, *named.get("images", ()))]
        parts += [{"type": "video", "video": named["video"]}] if "video" in named else []
        parts += [{"type": "audio", "audio": clip} for clip in named.get("clips", ())]
        parts += [{"type": kind, kind: named[kind]} for kind in ("audio", "text") if kind in named]
        messages = [*earlier, last | {"content": parts + last["content"]}]
        if not messages[-1]["content"]:
            raise ValueError("the request is empty; expected a text, `messages` or a file")
        for part in (part for message in messages for part in message["content"]):
            check_marks(self.processor, part.get("text", ""))
            if "audio" in part:
                self._check_clip(len(part["audio"]) / self.feature_extractor.sampling_rate)
        if self.system and messages[0]["role"] != "system":
            content = [{"type": "text", "text": self.system}]
            messages.insert(0, {"role": "system", "content": content})
        return messages

    def _check_clip(self, seconds: float) -> None:
        if seconds < _SHORTEST_S:
            raise ValueError(f"audio: a clip has {seconds:.3f} s, and the least is {_SHORTEST_S}")
        most = self.feature_extractor.chunk_length
        if seconds > most and self.processor.audio_kwargs.get("truncation", True):
            raise ValueError(f"audio: a clip has {seconds:.1f} s, and the model hears {most} s")

    def inputs(self, named: dict[str, Any], **processing: Any) -> Any:
        options = {"tokenize": True, "return_dict": True, "return_tensors": "pt"}
        inputs = self.processor.apply_chat_template(
            self._conversation(named),
            add_generation_prompt=True,
            processor_kwargs=processing,
            **options,
        )
        return inputs.to(self.model.device, self.model.dtype)

    def _answer(self, inputs: Any, tokens: torch.Tensor, most: int) -> dict[str, Any]:
        made = tokens[0, inputs["input_ids"].shape[1] :]
        is_cut = len(made) >= most and made[-1] != self.tokenizer.eos_token_id
        text = self.processor.decode(made, skip_special_tokens=True)
        return {"generated_text": text, "finish_reason": "length" if is_cut else "stop"}


class Talking(Answering):
    """A thinker and a talker, as in Qwen's omni models. Plain settings are the thinker's."""

    sampling_rate = 24_000

    def __init__(self, model: Any, processor: Any) -> None:
        super().__init__(model, processor, ["text", "audio"] if model.has_talker else ["text"])
        if model.has_talker:
            self._voices = list(getattr(model, "speaker_map", ()) or model.talker.config.speaker_id)
            self.takes += ("voice", "speaker")
            self.schemas["voice"] = voice_schema(self._voices)
            # Qwen3-Omni's talker reads this for a prompt with both sound and a picture.
            model.talker.config.audio_config = model.thinker.config.audio_config

    @torch.no_grad()
    def __call__(self, **named: Any) -> dict[str, Any]:
        mode, inputs = self._mode(named, self._modes[-1]), self.inputs(named)
        settings: dict[str, Any] = {"thinker_max_new_tokens": _MAX_NEW_TOKENS}
        for name, value in self._settings(named).items():
            has_prefix = name.startswith(("thinker_", "talker_", "token2wav_"))
            settings[name if has_prefix else f"thinker_{name}"] = value
        voices = {chosen_voice(named[n], self._voices) for n in ("voice", "speaker") if n in named}
        if len(voices) > 1:
            raise ValueError("voice: it is another name for `speaker`; give one of them")
        voice = {"speaker": voices.pop()} if voices else {}
        codes = _Counter()
        if "talker_max_new_tokens" not in settings:
            settings |= {"talker_max_new_tokens": _MAX_CODES, "talker_stopping_criteria": [codes]}
        output = self.model.generate(**inputs, **settings, **voice, generation_mode=mode)
        tokens, wave = output if mode == "audio" else (output, None)
        result = self._answer(inputs, tokens, settings["thinker_max_new_tokens"])
        if wave is not None:
            samples = wave.float().cpu().numpy().reshape(-1)
            result |= {"audio": samples, "sampling_rate": self.sampling_rate}
        is_cut = codes.count >= _MAX_CODES
        return result | cut_short("speech", "talker_max_new_tokens") if is_cut else result


class _Counter(StoppingCriteria):  # type: ignore[misc]
    """Counts a loop's tokens, since `generate` returns the talker's sound and not its codes."""

    count = 0

    def __call__(self, input_ids: Any, scores: Any, **kwargs: Any) -> Any:
        self.count += 1
        return input_ids.new_zeros(len(input_ids), dtype=torch.bool)


class Painting(Answering):
    """A language model that also generates a picture's tokens, as Janus does."""

    def __init__(self, model: Any, processor: Any) -> None:
        super().__init__(model, processor, ["text", "image"])
        self.takes += ("num_return_sequences",)

    @torch.no_grad()
    def __call__(self, **named: Any) -> dict[str, Any]:
        asks = named.keys() & {"image", "images", "messages"}
        mode, settings = self._mode(named, "text" if asks else "image"), self._settings(named)
        inputs = self.inputs(named, generation_mode=mode)
        settings["return_dict_in_generate"] = False
        if mode == "text":
            unread = named.keys() & {"num_return_sequences"} | settings.keys() & {"guidance_scale"}
            if unread:
                raise ValueError(f"{min(unread)}: it applies only to pictures")
            most = settings.setdefault("max_new_tokens", _MAX_NEW_TOKENS)
            return self._answer(inputs, self.model.generate(**inputs, **settings), most)
        if "pixel_values" in inputs:
            raise ValueError("image: the model makes a picture from text alone")
        if settings.keys() & {"max_new_tokens", "max_length"}:
            raise ValueError("a picture has a fixed number of tokens, so it takes no limit")
        settings["num_return_sequences"] = named.get("num_return_sequences", 1)
        tokens = self.model.generate(**inputs, **settings, generation_mode=mode)
        return {"images": [*map(self._picture, self.model.decode_image_tokens(tokens))]}

    def _picture(self, pixels: torch.Tensor) -> Image.Image:
        """Undo the processor's normalization. Its own `postprocess` fails on the model's output."""
        scale = self.processor.image_processor
        std, mean = torch.tensor(scale.image_std), torch.tensor(scale.image_mean)
        values = pixels.float().cpu() * std + mean
        require_finite(values, "the picture")
        return Image.fromarray((values / scale.rescale_factor).clamp(0, 255).byte().numpy())
