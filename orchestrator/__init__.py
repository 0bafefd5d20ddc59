"""The parent process's side of a pipeline: it starts the stages and leads requests through them.

Read `orchestrator.py` first, which is the whole public API. It delegates to `pipeline.py`, the
running pipeline, and imports run down this list:

- `control/` changes a running stage: adapters, sleep, weights and RPCs.
- `session/` holds conversations, typed or spoken, whose turns are ordinary requests.
- `routes/` maps a kind of work, such as chat or speech, onto any graph.
- `observe/` times requests and counts steps.
- `request/` leads one request through the graph.
- `cache/` reuses the outputs of stages that have run on the same inputs before.
- `pool/` queues a stage's requests, routes them to its replicas, and retries them.
- `replicas/` starts, restarts and scales a stage's processes.
- `config/` loads a pipeline's description, builds its graph, and checks requests against it.

`observer.py` is how the server and `omnistage bench` see an orchestrator.
`host.py` is `omnistage stage`, which runs one replica for an orchestrator on another machine.
"""
