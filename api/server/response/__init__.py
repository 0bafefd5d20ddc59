"""Turns a request's events and outputs into HTTP responses.

Read `rendering.py` first, which encodes JSON and image files. `audio.py` encodes audio files,
`subtitles.py` a timed transcript, `items.py` the Responses API's output, and `headers.py` the
headers that report on a call.
"""
