"""The task engine: serves transformers' task pipelines, and batches their calls to the model.

Each request is one unmodified pipeline call, which parks whenever it calls the model. Read
engine.py first, then run.py for the parking and merge.py for the batching. arguments.py checks
requests, loading.py loads and checks the model, and whisper.py keeps silence from becoming words.
"""
