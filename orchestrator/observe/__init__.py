"""Measurements of a running pipeline.

`observer.py` gives the server and `omnistage bench` each request's timings and each stage's load.
"""
