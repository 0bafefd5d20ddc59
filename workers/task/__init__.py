"""The task engine: serves transformers' task pipelines, and batches their calls to the model.

Each request is one unmodified pipeline call. Read engine.py first. A model that generates is
batched by workers/model/merged/, and any other by merge.py. arguments.py checks requests,
loading.py loads and checks the model, and pipelines/ serves the models that transformers' pipelines
do not. streams/ sends results early, and outputs.py picks the output's fields.

For speech recognition, whisper.py follows Whisper's windows, with silence.py and segments.py, and
long_clips.py cuts a clip up for other models. conversations.py transcribes a chat's sound.
prompts.py lends the handling of conversations to plugins.
"""
