"""Turns a request's events and outputs into HTTP responses.

Read `rendering.py` first, which encodes JSON and image files. `audio.py` encodes audio files, and
`items.py` makes the Responses API's output.
"""
