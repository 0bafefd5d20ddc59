"""The routes, with one file for each family. `completions.py` is the shortest one to read first.

To add a route, write a handler in the file of its family:

    class Summary(OpenAIBody, kw_only=True):
        text: str

    @router.add("POST", "/v1/summaries")
    async def summarize(call: Call, body: Summary) -> Any:
        '''Summarize a text.'''
        builder = RequestBuilder(call.observer, body, call.service.target("chat"))
        builder.put_prompt(f"Summarize this: {body.text}")
        builder.put_extras(call.extras)
        answer = await call.ask(builder)
        return {"summary": "".join([text async for text in answer.texts()])}

The API key, body parsing, the choice of pipeline, limits, errors, metrics and the OpenAPI entry
come with the decorator; `Endpoint` in `../endpoint.py` lists its options. A new family's file has
its own `router = Router()`, and is added to `_FAMILIES` below. A family that needs its own kind of
stage also gets a field of `Routes` in `stages/options/serving.py`, and a rule in
`orchestrator/routes/targets.py`.
"""

from . import (
    admin,
    chat,
    completions,
    embeddings,
    images,
    native,
    responses,
    speech,
    status,
    transcriptions,
    videos,
)

_FAMILIES = (
    native,
    chat,
    responses,
    completions,
    images,
    speech,
    transcriptions,
    videos,
    embeddings,
    status,
    admin,
)
ENDPOINTS = [endpoint for family in _FAMILIES for endpoint in family.router]
