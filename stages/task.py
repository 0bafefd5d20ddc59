"""The task stage's options and output."""

from .options import ModelOptions


class TaskOptions(ModelOptions, frozen=True, kw_only=True, tag="task"):
    pass
