"""The loop that drives every stage type's engine.

Read `loop.py` first: it receives requests, asks `scheduler.py` for a batch, and steps the `Engine`
of `engine.py`. `inlet.py` and `outlet.py` are a request's streams in and out. `calls/` answers RPCs
and control calls between steps, and `device/` deals with memory and fatal device errors.
`watchdog.py` enforces `step_timeout`, and `faults.py` describes an exception for the orchestrator.
"""
