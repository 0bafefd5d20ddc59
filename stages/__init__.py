"""Each stage type's options, parameters and outputs, and the client that talks to a stage."""

from .diffusion import DiffusionOptions
from .function import FunctionOptions
from .options import StageOptions
from .text import TextOptions

STAGE_TYPES: dict[str, type[StageOptions]] = {
    "text": TextOptions,
    "diffusion": DiffusionOptions,
    "function": FunctionOptions,
}
