"""Benchmarks against the programs that one would use in place of omnistage.

__main__.py lists the suites; read overhead.py first. Each on_*.py file is a peer's side, and runs
as a process through programs.py. scores.py turns the times into ratios, and isolation.py keeps the
whole run off the network.
"""
