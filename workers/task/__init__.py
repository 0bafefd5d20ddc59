"""The task engine: serves transformers' task pipelines, and batches their calls to the model.

Each request is one unmodified pipeline call. Read engine.py first. A model that generates is
batched by workers/model/merged/, and any other by merge.py. arguments.py checks requests,
loading.py loads and checks the model, streams/ sends results early, and whisper.py follows
Whisper's windows, with silence.py and segments.py. conversations.py transcribes a chat's sound, and
prompts.py lends the handling of conversations to plugins.
"""
