"""Conversations: a history, and turns that run as ordinary requests.

Read `session.py` first, which is the public class. It keeps a `history.py` in its `state.py`, and
`plans.py` turns that into a request for the stages that `roles.py` has found. `live/` and
`detection/` add a microphone.
"""
