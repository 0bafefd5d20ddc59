"""Keeps track of which weights a worker loads.

Read `pins.py` first: it keeps all of a stage's processes on the same weights. `fingerprint.py`
hashes local files for it, and `downloads.py` reports hub downloads to the orchestrator.
"""
