"""The Orchestrator's control methods: RPCs, adapters, sleep, weight updates and profiling.

Each function checks its arguments, and sends the stage's replicas a typed message from
transport/calls.py. Read `../pool/change.py` first: it takes a message to all replicas at a safe
point, or to none. The Orchestrator's methods of the same names document the arguments.
"""
