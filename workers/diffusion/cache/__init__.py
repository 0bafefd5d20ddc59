"""Step caches whose state belongs to a request, so that they work inside a merged forward."""
