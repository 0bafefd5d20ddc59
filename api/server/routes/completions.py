"""/v1/completions: runs the chat route's stage without its chat template."""

from collections.abc import AsyncIterator
from itertools import accumulate
from typing import Annotated, Any, ClassVar

from msgspec import Meta

from ...orchestrator.routes.answers import Answer
from ..call import Call
from ..endpoint import EVENTS, JSON, Router
from ..errors import invalid
from ..request.building import RequestBuilder
from .text import TextBody, Update, check_choices, respond

router = Router()


class Completion(TextBody, kw_only=True):
    """A text, token ids, or a list of either, to continue."""

    no_ops: ClassVar = {"best_of": (1,), "echo": (False,), "suffix": ("",)}
    id_prefix: ClassVar = "cmpl"
    objects: ClassVar = ("text_completion", "text_completion")

    prompt: str | list[str | int | list[int]]
    logprobs: Annotated[int, Meta(ge=0, le=20)] | bool = False


@router.add("POST", "/v1/completions", gives=(JSON, EVENTS))
async def complete(call: Call, body: Completion) -> Any:
    """Continue a text."""
    target, given = call.service.target("chat"), body.prompt
    if given == []:
        raise invalid("prompt", "the list is empty; expected text or token ids")
    is_one = isinstance(given, str) or all(isinstance(token, int) for token in given)
    prompts, answers = [given] if is_one else given, []
    check_choices(call, len(prompts) * body.n)
    for prompt in prompts:
        builder = RequestBuilder(call.observer, body, target)
        builder.put_prompt(prompt)
        body.put_sampling(builder)
        if body.logprobs is not False:
            body.put_logprobs(builder, int(body.logprobs))
        builder.at(target.output.origin).put_reporting(["allow_partial"])
        builder.put_extras(call.extras)
        if "raw" in builder.ready.signature.names:
            builder.put_default("raw", True)
        streamed = [target.output.origin] if body.stream else []
        answers += [await call.ask(builder, streamed, choice) for choice in range(body.n)]
    return await respond(call, body, [_updates(answer) for answer in answers])


async def _updates(answer: Answer) -> AsyncIterator[Update]:
    offset = 0
    async for event in answer.run.joined():
        if text := answer.text_in(event):
            delta = answer.delta_in(event)
            yield {"text": text} | (_logprobs(delta.logprobs, offset) if delta.logprobs else {})
            offset += len(text)
    yield {"text": "", "finish_reason": answer.finish_reason}


def _logprobs(entries: list[dict[str, Any]], offset: int) -> Update:
    """Convert tokens to this route's form. `offset` is where the first starts in the answer."""
    tokens = [entry["token"] for entry in entries]
    # Only a character's first byte counts, since a token may hold a part of one.
    lengths = (sum(byte & 0xC0 != 0x80 for byte in entry["bytes"]) for entry in entries[:-1])
    tops = ([*entry["top_logprobs"], entry] for entry in entries)
    logprobs = {
        "tokens": tokens,
        "token_logprobs": [entry["logprob"] for entry in entries],
        "top_logprobs": [{each["token"]: each["logprob"] for each in top} for top in tops],
        "text_offset": [*accumulate(lengths, initial=offset)],
    }
    return {"logprobs": logprobs}
