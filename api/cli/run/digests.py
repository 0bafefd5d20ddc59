"""Computes digests of the settings that shaped a row's results, for `--resume` to compare."""

from collections.abc import Collection, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

from ...stages.types import STAGE_TYPES
from .rows import digest

# Manifests store these digests. To change one for a config that is valid today, raise VERSION and
# teach migration.py the version before.
VERSION = 2

# The options that decide where, when and how fast a request runs, but not what it returns. An
# option that is not listed counts as one that changes results. Only the first group is ignored for
# another package's stage type, which may give any other name a meaning of its own.
_SCHEDULING_OF_EVERY_TYPE = {
    *("replicas", "devices", "threads", "inline", "max_batch_size", "max_payload"),
    *("init_timeout", "step_timeout", "stall_timeout", "heartbeat_timeout"),
    *("retries", "max_restarts", "restart_backoff"),
}
SCHEDULING = _SCHEDULING_OF_EVERY_TYPE | {
    *("device", "parallel", "launcher", "resources", "address", "key_file", "api_key_env"),
    *("connect_timeout", "read_timeout", "start_wait", "http_retries", "http_backoff"),
    *("batch_key", "rows_per_step", "step_execution", "prefill_chunk", "max_batch_tokens"),
    *("prefix_reuse", "prompt_cache_memory", "cuda_graphs", "compile", "max_cpu_loras"),
    *("offload", "pin_memory", "vae_slicing", "parallel_loading", "partial_loras", "standby"),
    *("idle_timeout", "reuse", "speculative", "encoder_cache_memory"),
    "revision",  # the commit that it leads to is compared once the model has loaded
}
# These options change only a row that has a warning, because its answer was cut or a stage failed.
LIMITS = {"max_model_len", "kv_cache_memory", "optional"}
# Only these options matter for a stage that the row skipped.
_ROUTING = ("inputs", "when", "unless")
_SCHEDULING_VARIABLES = frozenset(
    {"PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF", "CUDA_VISIBLE_DEVICES", "OMP_NUM_THREADS"}
)

Options = Mapping[str, Any]


@dataclass(frozen=True)
class Settings:
    """A run's settings as the user wrote them.

    The options are not resolved, so a moved folder or a later release's defaults are no change.
    """

    stages: Mapping[str, Options]  # only those that the run needs
    outputs: list[str]
    wanted: list[str] | None
    # Rows differ in few ways that matter here, and the digests cost more than a no-op request.
    _known: dict[Hashable, dict[str, str]] = field(default_factory=dict, init=False, compare=False)

    def digests(self, params: Options, ran: Collection[str], warned: bool) -> dict[str, str]:
        """Return the digests of a row that has these `params`, and outputs from `ran` stages."""
        defaults = ((name, self.stages.get(name, {}).get("defaults") or ()) for name in params)
        overridden = [(name, key) for name, keys in defaults for key in keys if key in params[name]]
        case = frozenset(overridden), frozenset(ran), warned
        if case not in self._known:
            self._known[case] = self._compute(params, ran, warned)
        return self._known[case]

    def _compute(self, params: Options, ran: Collection[str], warned: bool) -> dict[str, str]:
        ignored = SCHEDULING if warned else SCHEDULING | LIMITS
        sections: dict[str, Any] = {}
        for name, options in self.stages.items():
            if name in ran:
                sections[f"stages.{name}"] = _shaping(options, params.get(name, {}), ignored)
            else:
                sections[f"stages.{name}"] = {key: options.get(key) for key in _ROUTING}
        sections["--want" if self.wanted else "outputs"] = sorted(self.wanted or self.outputs)
        return {key: digest(_spelt_out(section)) for key, section in sections.items()}


def _shaping(options: Options, params: Options, ignored: set[str]) -> dict[str, Any]:
    """Return the options that shape the output of a request that has these `params`."""
    kept = {key: value for key, value in options.items() if value is not None}
    kept["defaults"] = {k: v for k, v in kept.get("defaults", {}).items() if k not in params}
    if kept["type"] not in STAGE_TYPES:  # stored digests depend on this test, so it must stay
        ignored = ignored & {*_SCHEDULING_OF_EVERY_TYPE, "optional"}
    elif kept.get("parallel", {}).get("vae", 1) > 1:
        kept["vae_tiling"] = kept.get("vae_tiling") or True  # a parallel VAE decodes in tiles
    placements = []
    shared = kept.pop("env", {})
    for own in kept.pop("per_replica", None) or [{}]:
        env = {**shared, **own.get("env", {})}
        on_cpu = (own.get("device") or kept.get("device")) == "cpu"
        placements.append(
            {
                "env": {k: str(v) for k, v in env.items() if k not in _SCHEDULING_VARIABLES},
                "dtype": kept.get("dtype", "float32" if on_cpu else None),
            }
        )
    kept["dtype"] = None  # `placements` holds the dtype
    kept["placements"] = {digest(placement) for placement in placements}
    return {key: value for key, value in kept.items() if key not in ignored}


def _spelt_out(value: Any) -> Any:
    """Return `value` in a form that JSON holds exactly. JSON lacks infinity and non-text keys."""
    if isinstance(value, Mapping):
        return {repr(key): _spelt_out(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_spelt_out(item) for item in value]
    return sorted(map(repr, value)) if isinstance(value, set) else repr(value)
