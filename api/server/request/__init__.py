"""Turns an HTTP body into an orchestrator `Request`.

Read `building.py` first: it maps the fields of an OpenAI route onto inputs and stage parameters.
Before that, `bodies.py` parses the body, and `uploads.py` decodes its files. `messages.py` handles
chat messages, `items.py` the Responses API's input, and `limits.py` checks the result.
"""
