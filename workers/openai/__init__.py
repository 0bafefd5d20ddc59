"""The engine that calls an OpenAI-compatible server. It imports no model library.

Read `engine.py` first, which retries calls. `body.py` builds a call, `server.py` makes it over
HTTP, `reply.py` adds up the streamed events, and `output.py` checks the result."""
