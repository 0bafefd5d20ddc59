"""The HTTP server: OpenAI's routes, a native route, metrics and the playground.

Start with `routes/__init__.py`, which shows how to add a route. A call goes from `app.py` (routing)
through `endpoint.py` (key, body, disconnects) to a handler in `routes/`. The handler builds a
request with `request/`, starts it through its `Call`, and encodes the answer with `response/`.
`server.py` holds what all calls share, and chooses among its pipelines, each a `Service`.
`slow_calls.py` starts the watch on a call that lasts. `metrics.py` counts in `series.py`.
`lifespan.py` runs the application for `omnistage serve`, with `garbage.py` beside it. `realtime/`
is the one WebSocket route.

Nothing here looks at a stage type's name or class. The server reads only what the type declares in
`StageOptions` and in its engine's `Ready`.
"""
