"""Loads a stock diffusers pipeline as the stage's options describe it.

Read pipeline.py first. It finds each component with components.py, and applies dummy.py (random
weights), quantize.py and settings.py (scheduler and VAE). lora.py loads adapters into the result.
"""
