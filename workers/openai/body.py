"""Builds the JSON body of a call from a request's inputs and parameters."""

import hashlib
import io
from typing import Any

from PIL import Image

from ...stages.types.openai import OpenAIOptions, OpenAIRequest
from ...stages.types.tools import calls_in
from ...transport.errors import InvalidRequest
from ...transport.values.media import data_url
from ..runtime.engine import Job
from ..text.messages import as_raw_prompt, build_messages, opened_image

# These parameters of a request go to the server unchanged.
_SAMPLING = ("temperature", "top_p", "presence_penalty", "frequency_penalty", "logit_bias")
_FORWARDED = (*_SAMPLING, "stop", "seed", "max_tokens", "reasoning_effort")


def parameters(request: OpenAIRequest) -> dict[str, Any]:
    """Return the parameters to send, except those that `extra_body` sets to null."""
    given = {name: value for name in _FORWARDED if (value := getattr(request, name)) is not None}
    return {name: value for name, value in given.items() if name not in (request.extra_body or ())}


def body(options: OpenAIOptions, model: str, job: Job[OpenAIRequest]) -> dict[str, Any]:
    """Return the body's fields. A null in `extra_body` leaves that field out."""
    request, extra = job.state, job.state.extra_body or {}
    fields = parameters(request)
    fields |= {"model": model, "stream": True, "stream_options": {"include_usage": True}}
    messages, media = build_messages(request, options, job.params | job.inputs)
    pictures = map(_as_part, map(opened_image, media.pop("image", ())))
    for kind in media:
        raise InvalidRequest(f"messages: an openai stage sends no {kind}")
    for message in messages:
        if isinstance(parts := message["content"], list):
            parts[:] = [next(pictures) if part["type"] == "image" else part for part in parts]
        if calls := calls_in(message):
            message["tool_calls"] = [call.as_openai() for call in calls]
    if request.tools:
        fields |= {n: getattr(request, n) for n in ("tools", "tool_choice", "parallel_tool_calls")}
    if request.token_logprobs and request.raw:
        fields["logprobs"] = max(request.top_logprobs, 1)  # To llama.cpp, 0 means none.
    elif request.token_logprobs:
        fields |= {"logprobs": True, "top_logprobs": max(request.top_logprobs, 1)}
    if request.raw:
        fields["prompt"] = as_raw_prompt(messages)
    else:
        fields["messages"] = messages
    if request.json_schema is not None:
        schema = {"name": "answer", "strict": True, "schema": request.json_schema}
        fields["response_format"] = {"type": "json_schema", "json_schema": schema}
    fields |= extra
    salts = job.cache_salt, extra.get("cache_salt", "")
    if None not in salts:  # This field is vLLM's.
        fields["cache_salt"] = hashlib.sha256(repr(salts).encode()).hexdigest()
    return {name: value for name, value in fields.items() if value is not None}


def _as_part(image: Image.Image) -> dict[str, Any]:
    file = io.BytesIO()
    image.save(file, "PNG")
    url = data_url("image/png", file.getvalue())
    return {"type": "image_url", "image_url": {"url": url}}
