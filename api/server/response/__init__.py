"""Turns a request's events and outputs into HTTP responses.

Read `answers.py` first: it picks a route's answer out of the events. `rendering.py` encodes JSON
and image files, `audio.py` encodes audio files, and `items.py` makes the Responses API's output.
"""
