"""Runs an example through a pipeline to find out how it can be served.

Read example.py first: it picks the example and drives the rest. trial.py finds whether requests can
share forwards, on the requests of variants.py, and verdict.py words the outcome. batch_size.py
measures how many rows are worth sharing, and saved_costs.py keeps its timings for later starts.
guidance.py uses dry runs to find the guidance arguments that a pipeline ignores.
"""
