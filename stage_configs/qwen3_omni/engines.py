"""Qwen3-Omni's engines, as changes to Qwen2.5-Omni's."""

from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor

from omnistage import InvalidRequest
from omnistage.plugin import Generation, Job

from ..qwen_omni import engine, talker, thinker, token2wav

_CHUNK = 300  # The frames that code-to-wave decodes at once.
_CONTROLS = 1024  # The last of the talker's tokens are not codes.


class _Qwen3(engine.SubmodelEngine):
    family: ClassVar = "Qwen3-Omni", "Qwen3OmniMoeForConditionalGeneration"

    def load_speakers(self) -> dict[str, Any]:
        return dict(self.whole.config.talker_config.speaker_id or {})


class Thinker(_Qwen3, thinker.Thinker):
    """A thought is a token's embedding, or for media, a middle layer's state."""

    def load(self) -> Any:
        model = super().load()
        model.generation_config.eos_token_id = self.whole.config.im_end_token_id
        return model

    def marks(self, speaker: Any) -> tuple[list[int], list[int]]:
        config = self.whole.config
        padding = config.tts_pad_token_id
        return [config.tts_bos_token_id, padding], [config.tts_eos_token_id, padding]

    def thoughts(self, layers: tuple[Tensor, ...], media: Tensor) -> Tensor:
        middle = layers[self.whole.config.talker_config.accept_hidden_layer]
        return torch.where(media, middle.to(layers[0]), layers[0])


class Talker(_Qwen3, talker.Talker):
    """Reads the user's turns and the answer. Its code predictor completes each frame."""

    def load(self) -> Any:
        model = super().load()  # It reads this for a prompt with both sound and a picture.
        model.config.audio_config = self.whole.config.thinker_config.audio_config
        return model

    def speak(
        self, job: Job[Generation], thoughts: talker.Thoughts, settings: dict[str, Any]
    ) -> tuple[list[Any], bool]:
        whole, prompt, length = self.whole, thoughts.prompt, thoughts.prompt.shape[1]
        config, own = whole.config, self.model.config
        states = thoughts.read(length)
        start, padding = self.model.text_projection(thoughts.read(2)).chunk(2, 1)
        opens = prompt[0] == config.im_start_token_id
        turns = opens.nonzero()[:, 0]
        is_user = prompt[0, turns + 1][opens.cumsum(0) - 1] == config.user_token_id
        media = engine.is_media(prompt, config.thinker_config)
        asked = whole._get_talker_user_parts(0, length, media, states, states)[:, is_user]
        states, speaker = torch.cat([states, thoughts.read()], 1), self.speaker(thoughts.speaker)
        answer, answer_tokens, _ = whole._get_talker_assistant_parts(
            int(turns[-1]), length + 1, speaker, states, padding, start, padding
        )
        tokens = torch.cat([prompt[:, is_user], answer_tokens], 1)
        end, size = own.codec_eos_token_id, own.text_config.vocab_size
        self.observe(job, framing := _Framing(thoughts))
        firsts = self.model.generate(
            inputs_embeds=torch.cat([asked, answer], 1),
            talker_input_ids=tokens,
            attention_mask=torch.ones_like(tokens),
            trailing_text_hidden=padding[:, :0],  # With these two, the stock code adds no thought.
            tts_pad_embed=torch.zeros_like(padding),
            suppress_tokens=[token for token in range(size - _CONTROLS, size) if token != end],
            eos_token_id=end,
            **settings,
        )[0].tolist()
        return framing.frames[: len(firsts) - 1], firsts[-1] == end


class _Framing(talker.Speaking):
    """Keeps each frame that the code predictor completes, and adds a thought to it."""

    def on_loop(self, model: Any) -> None:
        self.frames: list[list[int]] = []

    def on_forward(self, model: Any, arguments: dict[str, Any]) -> None:
        arguments["output_hidden_states"] = True  # The code predictor starts from the last.
        if (frame := arguments.get("residual_codes")) is not None:
            self.frames += frame.tolist()
            thought = model.text_projection(self.thoughts.read())
            arguments["inputs_embeds"] = arguments["inputs_embeds"] + thought


class Code2Wav(_Qwen3, token2wav.Vocoding):
    """Calls the stock `chunked_decode`, a chunk in each step."""

    part = "code2wav"
    stepped = ("",)

    def run(self, job: Job[Generation]) -> dict[str, Any]:
        frames, config = self.options.parse(job.params | job.inputs).codes, self.model.config
        width, size = config.num_quantizers, config.codebook_size
        if any(len(frame) != width or max(frame) >= size for frame in frames):
            raise InvalidRequest(f"codes: expected frames of {width} codes, each below {size}")
        codes = torch.tensor(frames, device=self.device).view(1, -1, width).mT
        call = partial(self.model.chunked_decode, codes, chunk_size=_CHUNK)
        return self.voice(job, call, -(-len(frames) // _CHUNK))
