"""Loads a stock diffusers pipeline as the stage's options describe it.

Read pipeline.py first. It finds each component with components.py or modular.py, and their dtype
with dtypes.py. It applies dummy.py (random weights), quantize.py, settings.py (scheduler and VAE)
and addons.py (IP-Adapters and textual inversion). fit.py explains a model that does not fit in
memory, and lora.py loads adapters into the result.
"""
