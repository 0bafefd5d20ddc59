"""Classifies a model's generation config: each setting is applied, has no effect, or is refused.

A setting that a later transformers adds is refused until it is listed here."""

from collections.abc import Mapping
from typing import Any

from transformers import GenerationConfig

from ...stages.types.text import TextRequest
from ...transport.errors import ConfigError, InvalidRequest, unknown

# Applied in every mode, by the sampler and by the answer.
_OURS = (
    *("do_sample", "temperature", "top_k", "top_p", "min_p", "top_h", "typical_p"),
    *("epsilon_cutoff", "eta_cutoff", "repetition_penalty", "max_length", "max_new_tokens"),
    *("stop_strings", "bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id"),
)
# Applied in every mode, by transformers' own logits processors.
PROCESSORS = (
    *("bad_words_ids", "begin_suppress_tokens", "encoder_no_repeat_ngram_size", "guidance_scale"),
    *("encoder_repetition_penalty", "exponential_decay_length_penalty", "forced_bos_token_id"),
    *("forced_eos_token_id", "min_length", "min_new_tokens", "no_repeat_ngram_size"),
    *("sequence_bias", "suppress_tokens"),
)
# These are for a beam search, which `generate` runs, or say whether `generate` keeps a cache.
_PASSED_ON = (
    *("num_beams", "length_penalty", "early_stopping", "renormalize_logits", "use_cache"),
    "transformers_version",
)
# These leave the text as it is, and would disturb a stepped `generate`: speculation, extra outputs,
# compilation and kinds of cache. `remove_invalid_values` would hide a NaN, which is an error here.
_CLEARED = (
    *("use_mtp", "is_assistant", "num_assistant_tokens", "num_assistant_tokens_schedule"),
    *("assistant_confidence_threshold", "prompt_lookup_num_tokens", "max_matching_ngram_size"),
    *("assistant_early_exit", "assistant_lookbehind", "target_lookbehind", "speculation_type"),
    *("output_attentions", "output_hidden_states", "output_scores", "output_logits"),
    *("cache_implementation", "cache_config", "max_cache_len", "prefill_chunk_size"),
    *("compile_config", "disable_compile", "continuous_batching_config"),
    *("return_dict_in_generate", "remove_invalid_values"),
)
# Request parameters that need our sampler at every token.
_TOKEN_BY_TOKEN = (
    *("choices", "regex", "logprobs", "top_logprobs", "logit_bias"),
    *("presence_penalty", "frequency_penalty", "token_logprobs", "tools"),
)
# Values that mean "off".
_NEUTRAL = GenerationConfig._get_default_generation_params() | {
    "guidance_scale": 1,
    "low_memory": False,
    "min_new_tokens": 0,
    "penalty_alpha": 0,
    "token_healing": False,
}


def apply_overrides(config: GenerationConfig, overrides: Mapping[str, Any]) -> None:
    """Write the stage's `generation_config` into the model's. Refuse what no mode can apply."""
    names = {name for name in vars(GenerationConfig()) if not name.startswith("_")}
    for name, value in overrides.items():
        if name not in names:
            raise ConfigError(f"generation_config: {unknown('setting', name, names)}")
        setattr(config, name, value)
    for name in _CLEARED:
        setattr(config, name, None)
    unapplied = names.difference(_OURS, PROCESSORS, _PASSED_ON)
    if refused := sorted(name for name in unapplied if _is_set(config, name)):
        raise ConfigError(
            f"generation_config: a text stage cannot apply {', '.join(refused)}. To go without, "
            f"give the stage `generation_config: {{{', '.join(f'{n}: null' for n in refused)}}}`"
        )


def needs_generate(config: GenerationConfig) -> str | None:
    """Return a setting of `config` that calls the model itself, and so needs its stock cache."""
    return next((name for name in ("num_beams", "guidance_scale") if _is_set(config, name)), None)


def has_processors(config: GenerationConfig) -> bool:
    return any(_is_set(config, name) for name in PROCESSORS)


def default_max_tokens(config: GenerationConfig, prompt_length: int, context: float) -> int | None:
    """Return the default for `max_tokens`, or None if the answer may fill the context.

    A `max_length` that only repeats a causal model's `context` says nothing about an answer."""
    if config.max_new_tokens is not None:
        most = config.max_new_tokens
    elif _is_set(config, "max_length") and config.max_length < context:
        most = config.max_length - prompt_length
    else:
        return None
    if most < 1:
        raise InvalidRequest(
            "max_tokens: give it, since the model's generation config leaves no room for an "
            f"answer to {prompt_length} tokens (see its max_length and max_new_tokens)"
        )
    return int(most)


def prevents_beam_search(request: TextRequest) -> str | None:
    """Return a parameter that acts on one token at a time, and so rules out a beam search."""
    if request.json_schema is not None:
        return "json_schema"
    return next((name for name in _TOKEN_BY_TOKEN if getattr(request, name)), None)


def _is_set(config: GenerationConfig, name: str) -> bool:
    return getattr(config, name, None) not in (None, _NEUTRAL.get(name), [])
