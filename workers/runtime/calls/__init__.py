"""RPCs and control calls, which a stage answers between two steps.

Read `dispatch.py` first. `extension.py` loads the user's own methods, and `state_digest.py` tells
whether one of them changed anything. `profiler.py` and `file_sync.py` handle the control calls
that every stage type has.
"""
