"""Pipelines for generating models that transformers' task pipelines serve in part or not at all.

Each follows the model's documented usage: the processor, `model.generate`, and a decode. speech.py
adds voices to the stock text-to-audio pipeline, transcriber.py serves language models that
transcribe, and omni.py those that answer with sound or pictures. Read declared.py first.
"""
