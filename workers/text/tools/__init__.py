"""Tool calls, with no code for any one model family.

Read `syntax.py` first: it learns how a model writes a call from its chat template. `prompt.py`
shows the tools and earlier calls to the model, `grammar.py` turns the syntax and the tools' schemas
into a grammar, and `answer.py` applies that grammar as soon as the model starts a call.
"""
