"""/v1/realtime: OpenAI's Realtime protocol, over a session's live conversation.

Read `socket.py` first. It gives each client event to `handlers.py`, which changes the session's
`config.py` and its `items.py`. What the conversation reports goes through `reports.py` into the
`outbox.py`. `formats.py` encodes the sound.
"""
