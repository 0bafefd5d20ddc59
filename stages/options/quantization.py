"""The option `quantization` of a stage that loads a transformers model."""

from typing import Any

from ...transport.errors import ConfigError, unknown

Quantization = str | dict[str, Any] | None
# These quantize only the weights, because a scale taken from the activations would make a request's
# result depend on the other requests in its batch.
TORCHAO_SHORTHANDS = {"int8": "Int8WeightOnlyConfig", "fp8": "Float8WeightOnlyConfig"}
_SHORTHANDS = ("int8", "int4", "fp8")
_BACKENDS = ("torchao", "bitsandbytes")


def check_quantization(given: Quantization, load_kwargs: dict[str, Any]) -> None:
    if given is None:
        return
    if isinstance(given, str) and given not in _SHORTHANDS:
        raise ConfigError(f"quantization: {unknown('quantization', given, _SHORTHANDS)}")
    backend = "torchao" if isinstance(given, str) else given.get("backend")
    if backend not in _BACKENDS:
        raise ConfigError(f"quantization.backend: {unknown('back end', str(backend), _BACKENDS)}")
    if "quantization_config" in load_kwargs:
        raise ConfigError("quantization: cannot go with `load_kwargs.quantization_config`")
    if backend == "torchao" and load_kwargs.get("device_map"):
        raise ConfigError("quantization: needs one `device`, not a `device_map`")
    if (
        backend == "torchao"
        and isinstance(given, dict)
        and type(given.get("quant_type")) is not str
    ):
        raise ConfigError("quantization: torchao needs the name of a `quant_type`")
