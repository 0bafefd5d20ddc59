"""A stage's replicas: the requests that each one holds, its process, and the state to restore.

Read `replica.py` first; it is the only file here on a request's path. `supervisor.py` starts and
restarts a replica's process, by the policy in `restarts.py`. `calls.py` makes RPCs and control
calls on it, and brings a new process up to the `desired_state.py`. `replica_set.py` scales,
restarts and calls all of a stage's replicas.
"""
