"""A stage as the orchestrator sees it: its options, and how to start it and talk to it.

Read `client.py` first: it is the orchestrator's end of one replica. `launch/` starts that replica
as a process, a thread, an attached stage or a Ray actor. `types/` declares each stage type's
options and outputs, and `options/` has the options that they share. Nothing here imports a model
library.
"""
