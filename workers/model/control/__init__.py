"""Changes the model of a running stage: LoRA adapters, weight updates, sleep and wake-up.

Read engine.py first, which answers the orchestrator's control calls. lora.py keeps the adapters by
name and decides which are loaded, and adapters.py edits peft's layers for it. weights.py updates,
moves and discards the model's own weights, which parameters.py finds by name.
"""
