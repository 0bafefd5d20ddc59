"""A seeded chaos run: requests against a graph whose replicas are killed and stopped at random.

Read run.py first. graphs.py has the pipelines and steps.py their functions. conversation.py
follows a session's history. census.py counts memory, descriptors and shared memory between rounds,
to find leaks.
"""
