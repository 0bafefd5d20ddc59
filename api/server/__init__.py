"""The HTTP server: OpenAI's routes, a native one, metrics and the playground."""
