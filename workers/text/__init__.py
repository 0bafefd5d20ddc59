"""The text engine: continuous batching for stock transformers causal models."""
