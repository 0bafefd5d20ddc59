"""Keeps track of which weights a worker loads.

Read `pins.py` first: it keeps all of a stage's processes on the same weights. `fingerprint.py`
hashes local files for it, and `downloads.py` reports hub downloads to the orchestrator.
`identity.py` hashes what a stage's outputs depend on, for the result cache. `fetch.py` and
`weightless.py` download a stage's files without loading its weights.
"""
