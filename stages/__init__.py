"""Each stage type's options, parameters and outputs, and the client that talks to a stage."""

from .diffusion import DiffusionOptions, DiffusionOutput
from .function import FunctionOptions, FunctionOutput
from .options import StageOptions
from .text import TextOptions, TextOutput

STAGE_TYPES: dict[str, type[StageOptions]] = {
    "text": TextOptions,
    "diffusion": DiffusionOptions,
    "function": FunctionOptions,
}

Output = TextOutput | DiffusionOutput | FunctionOutput
