"""Measurements of a running pipeline, for the server and for `omnistage bench`.

Read `observer.py` first. It submits requests that record their `timings.py`, and reports each
stage's `load.py`.
"""
