"""A pipeline's config and graph, and a request's way through it."""
