"""A stage as requests see it: a queue in front of its replicas.

Read `pool.py` first. `StagePool` queues each `StageRequest`, sends it to the replica that
`routing.py` picks, and sends it again if that replica dies. `backpressure.py` and `backlog.py`
bound what piles up behind a slow reader or a slow stage. `calls.py` and `hooks.py` make the stage
requests that no edge asks for. `change.py` changes a running stage, and `idle.py` lets one sleep.
`group.py` makes the pools, and shares them among pipelines.
"""
