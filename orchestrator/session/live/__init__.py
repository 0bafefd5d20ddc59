"""Live audio: transcribes the turns that `../detection/` finds, and answers them aloud.

Read `conversation.py` first. Both `live.py`, the public class, and the server's Realtime route
drive one. Each turn is an `utterance.py` and gets an `answer.py`, of which `spoken.py` keeps what
was heard. `requests.py` starts the work, early if it can.
"""
