"""Benchmarks that compare omnistage with other programs, in one run on the same cores.

Read race.py first: every benchmark is timed by it. __main__.py lists the suites of `make bench`,
most of which have a file of their own. gpu.py is `make bench-gpu`, peers/ is `make bench-peers`,
chaos/ is `make chaos`, and soak/ is `make soak`. docs/performance.md has the results.
"""
