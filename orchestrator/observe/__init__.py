"""Measurements of a running pipeline: a request's `timings.py`, and each stage's `load.py`.

The server and `omnistage bench` reach both through `../observer.py`.
"""
