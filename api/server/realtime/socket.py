"""Accepts a WebSocket as the HTTP routes would a call, and runs its session until either ends."""

import base64
from collections.abc import Collection
from contextlib import suppress
from functools import partial

import anyio
from starlette.requests import Request as HTTPRequest
from starlette.status import WS_1009_MESSAGE_TOO_BIG
from starlette.websockets import WebSocket, WebSocketDisconnect, WebSocketState

from ...orchestrator.config.arguments import TurnOptions
from ...orchestrator.config.schema import Config as Subgraph
from ...orchestrator.observe.timings import ObservedRequest
from ...orchestrator.pool.faults import reported
from ...orchestrator.results import Request
from ...orchestrator.session.state import SessionState
from ...transport.errors import InvalidRequest
from ..call import Call
from ..endpoint import error_response
from ..errors import REQUEST_ID, APIError, as_api_error
from ..request.bodies import BodyReader, RequestBody, threaded_if_large
from ..request.limits import check_request
from ..server import Server
from .config import Config
from .handlers import Handlers
from .reports import Reports

REALTIME = "/v1/realtime"
STALL_S = 60  # A client that reads nothing for this long is disconnected.
_MAX_UNSENT = 2**20  # While this much waits to be sent, no event of the client is read.
# A browser cannot set a header, so its key comes in a subprotocol: as it is, or in base64.
_PLAIN_KEY, _ENCODED_KEY = "openai-insecure-api-key.", "base64url-api-key."


async def converse(server: Server, socket: WebSocket) -> None:
    """Serve one client."""
    call = Call(server, HTTPRequest({**socket.scope, "type": "http"}), REALTIME)
    REQUEST_ID.set(call.request_id)
    offered = socket.scope.get("subprotocols", ())
    try:
        config = _admitted(call, offered)
        state = call.observer.sessions.start([])
    except Exception as error:
        response = error_response(as_api_error(error))
        response.raw_headers += call.response_headers()
        call.count_response(response.status_code)
        await socket.send_denial_response(response)
        return
    try:
        with suppress(WebSocketDisconnect, TimeoutError, OSError):
            subprotocol = "realtime" if "realtime" in offered else None
            await socket.accept(subprotocol, call.response_headers())
            call.count_response(101)
            await _run(call, socket, state, config)
    finally:
        state.close()


def _admitted(call: Call, subprotocols: Collection[str]) -> Config:
    """Check the key, the origin and the model, and return the session's first config."""
    for name in subprotocols:
        if name.startswith(_ENCODED_KEY):
            with suppress(ValueError):
                name = (
                    _PLAIN_KEY + base64.urlsafe_b64decode(name[len(_ENCODED_KEY) :] + "==").decode()
                )
        if name.startswith(_PLAIN_KEY):
            call.headers.setdefault("authorization", f"Bearer {name.removeprefix(_PLAIN_KEY)}")
    call.check_key("api")
    call.server.check_running()
    model, transcribes = call.queried_model, call.http.query_params.get("intent") == "transcription"
    call.choose(model or (call.server.sole_model("transcriptions") if transcribes else None))
    service = call.service
    service.check_enabled("realtime")
    if "realtime" not in service.routes:
        problem = "this pipeline has neither a stage for chat nor one for transcriptions"
        raise APIError(400, "unsupported_route", problem)
    kind = "transcription" if transcribes or "chat" not in service.targets else "realtime"
    return Config(call, {"type": kind, "model": model})


async def _run(call: Call, socket: WebSocket, state: SessionState, config: Config) -> None:
    reports = Reports(state, config, partial(_submit, call))
    reports.outbox.put("session.created", session=config.view())
    too_large = False

    async def receive() -> None:
        nonlocal too_large
        too_large = await _receive_all(call, socket, state, reports)
        tasks.cancel_scope.cancel()

    stall_s = min(STALL_S, state.sessions.options.max_idle_seconds)
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(receive)
        with suppress(WebSocketDisconnect, TimeoutError, OSError):
            await reports.outbox.send_all(socket, stall_s)
        tasks.cancel_scope.cancel()
    if too_large and socket.application_state == WebSocketState.CONNECTED:
        with anyio.fail_after(stall_s):
            await socket.close(WS_1009_MESSAGE_TOO_BIG, "the event is over max_body")


async def _receive_all(
    call: Call, socket: WebSocket, state: SessionState, reports: Reports
) -> bool:
    """Handle the client's events in order, until it disconnects or sends one over `max_body`.

    Returns True in the second case. The ASGI server's own limit may be higher than ours."""
    handlers = Handlers(call, reports)
    try:
        await state.sessions.detector.load()
    except Exception as error:
        state.close(reported(error))
    while (message := await socket.receive())["type"] == "websocket.receive":
        data, id = message.get("bytes") or (message.get("text") or "").encode(), None
        if len(data) > int(call.service.options.max_body):
            return True
        try:
            reader = BodyReader(call.http, RequestBody, call.service.options)
            fields = await threaded_if_large(len(data), reader.json, data)
            id = given[:512] if isinstance(given := fields.get("event_id"), str) else None
            await handlers.handle(fields)
        except Exception as error:
            reports.error(error, id)
        await reports.outbox.wait_below(_MAX_UNSENT)
        await reports.conversation.wait_for_room()
    return False


def _submit(
    call: Call, request: Request, subgraph: Subgraph, streamed: Collection[str], turn: TurnOptions
) -> ObservedRequest:
    try:
        check_request(call.observer, subgraph, request)
    except APIError as error:
        raise InvalidRequest(str(error)) from None
    return call.submit(request, subgraph, streamed, turn)
