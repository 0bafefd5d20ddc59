"""The thinker writes the answer, and sends its thoughts to the talker.

Thoughts travel in chunks of the form `{"states": [tokens, width]}`: first the prompt's and the
opening marks, then the answer's one at a time, then the end and padding marks. The first chunk also
has the `speaker`, the `prompt`'s tokens, and the `layout` of its media."""

from functools import partial
from typing import Any

import torch
from msgspec import structs
from torch import Tensor

from omnistage import Chunk, TextDelta
from omnistage.plugin import Detokenizer, Generation, Job, Observer, PromptEncoder, require_finite

from . import ThinkerOptions
from .engine import SubmodelEngine, is_media, sampling

_LAYOUT = {"image_grid_thw", "video_grid_thw", "video_second_per_grid"}


class Thinker(SubmodelEngine):
    """Calls the stock thinker's `generate`, and streams what each of its forwards makes."""

    part = "thinker"

    def __init__(self, options: ThinkerOptions, threads: int) -> None:
        super().__init__(options, threads)
        kind, hub = self.whole.config.model_type, self.hub_kwargs
        self.encoder = PromptEncoder(
            self.model, kind, options.model, hub=hub, system=options.system
        )
        voices = {"speaker": {"examples": [*self._speakers]}}  # The server lists them.
        self.ready = structs.replace(self.ready, schemas=voices)
        added = self.encoder.tokenizer.added_tokens_decoder
        self.special = {id for id, token in added.items() if token.special}
        # Stock computes logits for the whole prompt, which takes 600 KB for each token.
        self.model.lm_head.register_forward_pre_hook(lambda _, given: given[0][:, -1:])

    def marks(self, speaker: Any) -> tuple[list[int], list[int]]:
        """Return the tokens whose embeddings go before the answer's thoughts, and after them."""
        talker = self.whole.config.talker_config
        return [speaker["bos_token"]], [talker.tts_text_end_token_id, talker.tts_text_pad_token_id]

    def thoughts(self, layers: tuple[Tensor, ...], media: Tensor) -> Tensor:
        """Add each token's embedding to its last hidden state, unless it stands for media."""
        return layers[0].masked_fill(media, 0) + layers[-1].to(layers[0])

    def run(self, job: Job[Generation]) -> dict[str, Any]:
        request = self.options.parse(job.params | job.inputs)
        opening, closing = self.marks(self.speaker(request.speaker))
        inputs = self.encoder.encode(
            request.prompt,
            request.messages,
            history=request.history or (),
            images=[*_listed(request.image), *_listed(request.images)],
            clips=_listed(request.audio),
            video=request.video,
            video_fps=request.video_fps,
        )
        prompt, settings = inputs.input_ids[0], sampling(job, request)
        job.settled_params["speaker"] = request.speaker
        settings["max_new_tokens"] = min(request.max_tokens, self.encoder.limit - len(prompt))

        layout = {name: inputs[name] for name in inputs.keys() & _LAYOUT}
        if "feature_attention_mask" in inputs:
            layout["audio_feature_lengths"] = inputs.feature_attention_mask.sum(1)
        heading = {"speaker": request.speaker, "prompt": prompt, "layout": layout}
        writing = _Writing(self, job, heading, self._embed(opening))
        self.observe(job, writing)
        tokens = self.model.generate(**inputs, **settings)[0, len(prompt) :].tolist()
        writing.write(writing.detokenizer.finish())
        if job.submit.followed:
            writing.think(self._embed(closing))

        stopped = tokens[-1] in _listed(self.model.generation_config.eos_token_id)
        if not stopped and len(tokens) < request.max_tokens:
            limit = self.encoder.limit
            job.warnings.append(f"the text was cut at the model's limit of {limit} tokens")
        usage = {"prompt_tokens": len(prompt), "completion_tokens": len(tokens), "cached_tokens": 0}
        return {
            "text": writing.text,
            "token_ids": tokens,
            "finish_reason": "stop" if stopped else "length",
            "usage": usage | {"total_tokens": len(prompt) + len(tokens)},
            "seed": request.seed,
            "thoughts": [heading | {"states": torch.cat(writing.kept)}] if writing.kept else [],
        }

    def _embed(self, tokens: list[int]) -> Tensor:
        ids = torch.tensor(tokens, device=self.model.device)
        embeds: Tensor = self.model.get_input_embeddings()(ids)
        return embeds


class _Writing(Observer):
    """Streams one request's text. Its thoughts are streamed, or else `kept` for the output."""

    def __init__(
        self, engine: Thinker, job: Job[Generation], heading: dict[str, Any], opening: Tensor
    ) -> None:
        self._engine, self._submit, self._heading = engine, job.submit, heading
        self._emit = partial(engine.emit, job)
        self._opening, self._ended = opening, False
        self.detokenizer, self.text = Detokenizer(engine.encoder.tokenizer), ""
        self.kept: list[Tensor] = []

    def on_forward(self, model: Any, arguments: dict[str, Any]) -> None:
        arguments["output_hidden_states"] = self._submit.followed

    def on_output(self, model: Any, output: Any) -> None:
        require_finite(output.logits[:, -1], "the logits")
        if not self._submit.followed or self._ended:
            return
        layers = tuple(layer[0] for layer in output.hidden_states)
        if self._heading:
            media = is_media(self._heading["prompt"], model.config)[:, None]
            self.think(torch.cat([self._engine.thoughts(layers, media), self._opening]))
        else:
            self.think(self._engine.thoughts(layers, layers[0].new_zeros((), dtype=torch.bool)))

    def on_tokens(self, model: Any, rows: Tensor, ended: Tensor) -> None:
        # On some devices, `generate` notices the end a step late, and then takes that step back.
        if not self._ended and (token := int(rows[0, -1])) not in self._engine.special:
            self.write(self.detokenizer.add(token))
        self._ended |= bool(ended)

    def write(self, text: str) -> None:
        if text:
            self.text += text
            self._emit(TextDelta(text))

    def think(self, states: Tensor) -> None:
        if self._submit.piped:
            self._emit(Chunk(self._heading | {"states": states}))
        else:
            self.kept.append(states)
        self._heading = {}


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]
