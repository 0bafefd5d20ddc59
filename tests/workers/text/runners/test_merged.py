"""Models that cannot be packed share steps through their own `generate`, which is the oracle."""

import pytest

from omnistage import ConfigError
from omnistage.workers.model.merged.merger import MergedCall
from tests.support import together
from tests.support.text import answers
from tests.support.text_models import asking, greedy, prompt_of, serving, tiny

EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
DELTA = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "head_dim": 8, "num_experts": 4}
DELTA |= {"linear_key_head_dim": 8, "linear_value_head_dim": 8}
DELTA |= {"layer_types": ["linear_attention", "full_attention"]}
LLAMA4 = {"attention_chunk_size": 8, "floor_scale": 12, "attn_scale": 2.0, "head_dim": 8}
LLAMA4 |= {"no_rope_layers": [0, 1], "intermediate_size_mlp": 32, "num_local_experts": 2}
INDEXED = {"kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8}
INDEXED |= {"v_head_dim": 8, "index_head_dim": 16, "index_n_heads": 2, "num_key_value_heads": 4}
LONG_ROPE = {"rope_type": "longrope", "original_max_position_embeddings": 24, "rope_theta": 1e4}
LONG_ROPE |= {"short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
CACHES = {  # For each kind of cache: a model type, its settings, and its mode.
    "recurrent": ("mamba", {"state_size": 4}, "layers"),
    "delta rule and keys": ("qwen3_next", DELTA | EXPERTS, "layers"),
    "convolution and keys": ("lfm2", {"layer_types": ["conv", "full_attention"]}, "layers"),
    "chunks, and a length that is read": ("llama4_text", LLAMA4, "layers"),
    "windows with sinks": ("gpt_oss", {"sliding_window": 6, "num_local_experts": 4}, "packed"),
    "keys under changing RoPE": ("llama", {"rope_parameters": LONG_ROPE}, "layers"),
    "cross-attention": ("t5", {}, "layers"),
    "an indexer": ("deepseek_v32", INDEXED, "linear"),
    "on the modules": ("recurrent_gemma", {"num_hidden_layers": 3, "lru_width": 32}, "linear"),
    "none": ("openai-gpt", {}, "linear"),
}
WORK = [(prompt_of(13, 0), 24), (prompt_of(5, 1), 6), (prompt_of(30, 2), 14), (prompt_of(2, 3), 9)]


@pytest.mark.parametrize("cache", CACHES)
def test_requests_that_join_and_leave_equal_generate(cache, tmp_path):
    kind, settings, mode = CACHES[cache]
    model = tiny(kind, **settings)
    if model.config.is_encoder_decoder:  # It would repeat one token.
        model.generation_config.no_repeat_ngram_size = 1
    expected = [greedy(model, *each) for each in WORK]
    assert len({tuple(tokens[:6]) for tokens in expected}) > 2
    with serving(model, tmp_path, max_batch_size=3) as omni:  # The fourth joins late.
        assert omni.health()["w"][0].mode == mode
        results = together(omni, [asking(*each) for each in WORK])
    assert [result["w"].token_ids for result in results] == expected
    assert {result.stats["w"].largest_batch for result in results} == {3}


@pytest.fixture(scope="module")
def hybrid():
    return tiny("qwen3_next", **DELTA, **EXPERTS)


@pytest.fixture
def shapes(hybrid, monkeypatch):
    """For each forward of some of the hybrid's modules, its rows and tokens."""
    layers, seen = hybrid.model.layers, {"delta": [], "attention": [], "experts": []}
    for name, module in zip(
        seen, (layers[0].linear_attn, layers[1].self_attn, layers[1].mlp), strict=True
    ):
        stock = type(module).forward

        def forward(self, hidden_states, *args, name=name, stock=stock, **kwargs):
            if MergedCall.current() is not None:
                seen[name].append(tuple(hidden_states.shape[:2]))
            return stock(self, hidden_states, *args, **kwargs)

        monkeypatch.setattr(type(module), "forward", forward)
    return seen


def test_similar_lengths_share_whole_layers_and_a_long_prompt_passes_in_chunks(
    hybrid, shapes, tmp_path
):
    work = [*((prompt_of(4 + n, n), 40) for n in range(3)), (prompt_of(300, 9), 5)]
    with serving(hybrid, tmp_path, prefill_chunk=32) as omni:
        for seen in shapes.values():
            seen.clear()
        outputs = answers(omni, *(asking(*each) for each in work))
    assert [output.token_ids for output in outputs] == [greedy(hybrid, *each) for each in work]
    for seen in shapes.values():
        assert max(rows for rows, _ in seen) == 3  # The long one is in no stack.
        assert max(tokens for _, tokens in seen) == 32
    assert shapes["attention"].count((3, 1)) >= 37


@pytest.mark.parametrize("cache", ["recurrent", "delta rule and keys"])
def test_a_chats_next_turn_goes_on_from_the_last_turns_state(cache, tmp_path):
    hybrid = tiny(CACHES[cache][0], **CACHES[cache][1])
    first, other = prompt_of(20), prompt_of(9, 1)
    with serving(hybrid, tmp_path, prefill_chunk=4) as omni:
        answer, _ = answers(omni, asking(first, 8), asking(other, 12))
        second = first + answer.token_ids + prompt_of(6, 2)
        salted = omni.generate({"prompt": second}, params=asking([], 8).params, cache_salt="x")["w"]
        edited, turn = answers(omni, asking([3, *second[1:]], 8), asking(second, 8))
        assert omni.rpc("w", "kv_cache_bytes")[0] > 0
        omni.sleep("w")
        assert omni.rpc("w", "kv_cache_bytes") == [0]
    assert turn.token_ids == salted.token_ids == greedy(hybrid, second, 8)
    assert [each.usage.cached_tokens for each in (salted, edited, turn)] == [0, 0, 27]


def test_a_checkpoint_that_was_saved_without_its_cache_gets_one(tmp_path):
    model = tiny("mamba", state_size=4, use_cache=False)
    with serving(model, tmp_path) as omni:
        assert omni.health()["w"][0].mode == "layers"
        assert answers(omni, asking(*WORK[0]))[0].token_ids == greedy(model, *WORK[0])


def test_prefill_chunk_is_refused_where_it_would_change_nothing(tmp_path):
    with pytest.raises(ConfigError, match="prefill_chunk: has no effect"):
        serving(tiny("t5"), tmp_path, prefill_chunk=8).start()
