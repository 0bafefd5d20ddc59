"""The shipped pipelines, and the embedded painter."""
