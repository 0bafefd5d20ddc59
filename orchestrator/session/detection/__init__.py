"""Turn detection: finds where the user starts, pauses and stops in a stream of sound.

Read `microphone.py` first, which holds one session's sound. `detector.py` runs the model for all
sessions, and `endpoints.py` decides from its probabilities.
"""
