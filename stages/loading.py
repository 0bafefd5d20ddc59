"""The options that say how a diffusers pipeline is loaded."""

from .options import ModelOptions


class LoadingOptions(ModelOptions, frozen=True, kw_only=True):
    pass
