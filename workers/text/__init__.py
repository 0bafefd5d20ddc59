"""The text engine: continuous batching for stock transformers language models.

Read `engine.py` first. `builder.py` turns a request into a `Sequence` with the help of `input/`.
A runner from `runners/` computes the sequence's logits, and `output/` turns those into tokens and
text, by an `Answer` from `answer_builder.py`. `tools/` has what tool calls add on both sides.
The other files load and prepare the model."""
