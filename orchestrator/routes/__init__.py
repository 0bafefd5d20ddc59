"""Maps a kind of work, such as chat or speech, onto any graph, for the server and for sessions.

Read `targets.py` first, which finds the stage behind each route. `arguments.py` puts a field where
the graph reads it, and `answers.py` picks the answer out of a request's events.
"""
