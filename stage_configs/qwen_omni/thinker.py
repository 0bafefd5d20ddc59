"""The thinker writes the answer, and sends its thoughts to the talker.

A thought is a token's embedding plus its last hidden state. Thoughts travel in chunks of the form
`{"states": [tokens, width]}`: first the prompt's and the speaker's start token, then the answer's
one at a time, then the end and padding tokens. The first one also has `speaker` and `positions`."""

from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, Qwen2_5OmniThinkerForConditionalGeneration

from omnistage import Chunk, TextDelta
from omnistage.plugin import Context, Decoder, Detokenizer, Job, Limits, Need, Reading

from . import ThinkerOptions, ThinkerRequest
from .engine import SubmodelEngine
from .prompt import PromptEncoder
from .sampler import Sampler


class ThinkerState:
    """One request in the thinker."""

    context: Context  # Set once the prompt is embedded.

    def __init__(
        self, request: ThinkerRequest, inputs: Any, positions: Tensor, tokenizer: Any
    ) -> None:
        self.request = request
        self.inputs = inputs  # The processor's output. None once the prompt is embedded.
        self.prompt = inputs.input_ids[0]
        self.positions = positions
        self.sampler = Sampler(request, self.prompt.tolist())
        self.detokenizer = Detokenizer(tokenizer)
        self.text = ""
        self.unsent: list[Tensor] = []  # Thoughts that the talker has yet to get.


class Thinker(SubmodelEngine[ThinkerState]):
    """Runs a request's encoders in a step of their own, then decodes in shared steps."""

    def __init__(self, options: ThinkerOptions, threads: int) -> None:
        super().__init__(options, threads)
        config = self.config.thinker_config
        self._length = config.text_config.max_position_embeddings
        self._encoder = PromptEncoder(options.model, self.hub_kwargs, options.system, self._length)
        added = self._encoder.tokenizer.added_tokens_decoder
        self._special = {id for id, token in added.items() if token.special}
        # The checkpoint's generation config has no EOS token, so derive it as the whole model does.
        eos = GenerationConfig.from_model_config(config).eos_token_id
        self._eos = eos if isinstance(eos, list) else [eos]
        model = self.load(Qwen2_5OmniThinkerForConditionalGeneration, "thinker")
        self._decoder = Decoder(model.model.language_model, model.lm_head)
        self.limits = Limits(options.max_batch_size, Decoder.rows_per_step)

    def open(self, job: Job[ThinkerState]) -> None:
        request = self.options.parse(job.params | job.inputs)
        self.speaker(request.speaker)
        inputs = self._encoder.encode(request)
        heard = inputs.get("feature_attention_mask")
        positions, _ = self.model.get_rope_index(
            inputs.input_ids,
            image_grid_thw=inputs.get("image_grid_thw"),
            attention_mask=inputs.attention_mask,
            audio_seqlens=None if heard is None else heard.sum(1),
        )
        job.state = ThinkerState(request, inputs, positions[:, 0], self._encoder.tokenizer)
        job.settled_params = job.state.sampler.settled | {"speaker": request.speaker}
        job.need = Need(minor=True)

    def step(self, jobs: list[Job[ThinkerState]]) -> None:
        if (first := jobs[0].state).inputs is not None:  # The encoders' step is never shared.
            first.context = Context(self._embed_prompt(first.inputs), first.positions)
            first.inputs, jobs[0].need = None, first.context.need
            return
        readings = self._decoder.step([job.state.context for job in jobs])
        for job, reading in zip(jobs, readings, strict=True):
            try:
                if job.submit.followed:
                    self._keep_thoughts(job.state, reading)
                if reading.logits is not None:
                    self._add_token(job, job.state.sampler.pick(reading.logits))
                job.need = job.state.context.need
            except Exception as error:
                job.error = error

    def _embed(self, tokens: Any) -> Tensor:
        ids = torch.as_tensor(tokens, device=self.model.device)
        embeds: Tensor = self.model.get_input_embeddings()(ids)
        return embeds

    def _embed_prompt(self, inputs: Any) -> Tensor:
        """Return the prompt's embeddings, with the encoders' outputs for their placeholders."""
        model, inputs = self.model, inputs.to(self.model.device)
        prompt = inputs.input_ids[0]
        embeds = self._embed(prompt)
        if "input_features" in inputs:
            features = inputs.input_features.to(model.dtype)
            heard = model.get_audio_features(features, inputs.feature_attention_mask)
            embeds[prompt == model.config.audio_token_id] = heard.last_hidden_state.to(embeds)
        if "pixel_values" in inputs:
            seen = model.get_image_features(inputs.pixel_values, inputs.image_grid_thw)
            embeds[prompt == model.config.image_token_id] = torch.cat(seen.pooler_output).to(embeds)
        return embeds

    def _keep_thoughts(self, state: ThinkerState, reading: Reading) -> None:
        """Add the thoughts of the tokens that this step read to `unsent`."""
        embeds, end = reading.embeds, state.context.length
        if not state.sampler.tokens:  # For sound and pictures, a thought is only the hidden state.
            tokens, config = state.prompt[end - len(embeds) : end], self.model.config
            media = (tokens == config.audio_token_id) | (tokens == config.image_token_id)
            embeds = embeds.masked_fill(media[:, None].to(embeds.device), 0)
        state.unsent.append(embeds + reading.hidden.to(embeds))
        if end == len(state.prompt):
            state.unsent.append(self._embed([self.speaker(state.request.speaker)["bos_token"]]))

    def _add_token(self, job: Job[ThinkerState], token: int) -> None:
        """Stream the token's text and thoughts, then queue it for the decoder or end the job."""
        state, tokens = job.state, job.state.sampler.tokens
        room = self._length - len(state.prompt)
        last = token in self._eos or len(tokens) == min(state.request.max_tokens, room)
        delta = "" if token in self._special else state.detokenizer.add(token)
        delta += state.detokenizer.finish() if last else ""
        state.text += delta
        if delta and job.outlet:
            job.outlet.emit(TextDelta(delta))
        if last and job.submit.followed:
            talker = self.config.talker_config
            marks = [talker.tts_text_end_token_id, talker.tts_text_pad_token_id]
            state.unsent.append(self._embed(marks))
        if state.unsent and job.outlet and job.submit.piped:
            job.outlet.emit(Chunk(_take_chunk(state, first=len(tokens) == 1)))
        if not last:
            state.context.unread = self._embed([token])
            return
        if token not in self._eos and room < state.request.max_tokens:
            job.warnings.append(f"the text was cut at the model's limit of {self._length} tokens")
        read, written = len(state.prompt), len(tokens)
        usage = {"prompt_tokens": read, "completion_tokens": written, "cached_tokens": 0}
        job.output = {
            "text": state.text,
            "token_ids": tokens,
            "finish_reason": "stop" if token in self._eos else "length",
            "usage": usage | {"total_tokens": read + written},
            "seed": state.request.seed,
            "thoughts": [_take_chunk(state, first=True)] if state.unsent else [],
        }


def _take_chunk(state: ThinkerState, first: bool) -> dict[str, Any]:
    """Move the unsent thoughts into a chunk."""
    states, state.unsent = torch.cat(state.unsent), []
    heading = {"speaker": state.request.speaker, "positions": state.positions} if first else {}
    return {"states": states, **heading}
