"""The engine that calls an OpenAI-compatible server. It imports no model library."""
