"""The task engine: stock transformers pipelines, whose calls to the model merge."""
