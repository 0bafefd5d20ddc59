"""/v1/responses: OpenAI's Responses API, on the chat route's stage."""

from ..endpoint import Router

router = Router()
