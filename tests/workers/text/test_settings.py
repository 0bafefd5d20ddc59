"""A text stage applies what it is given, or refuses it by name. `generate` is the oracle."""

import pytest
import torch
import transformers as hf

from omnistage import ConfigError, InvalidRequest, Request, StageError
from omnistage.stages.types.text import TextRequest
from omnistage.workers.text.generation_config import apply_overrides
from omnistage.workers.text.output.sampling import Sampler, sample
from omnistage.workers.text.sequence import Sequence
from tests.support import together
from tests.support.text import answers, streamed
from tests.support.text_models import serving, tiny, words

PROMPTS = [[5, 6], [9, 30, 31, 7]]


def ask(prompt, seed=0, **params):
    return Request({"prompt": prompt}, seed, {"w": params})


def generated(model, prompt, seed=0, **settings):
    torch.manual_seed(seed)
    made = model.generate(torch.tensor([prompt]), **settings)[0].tolist()
    return made[1 if model.config.is_encoder_decoder else len(prompt) :]


@pytest.mark.parametrize("kind", ["llama", "t5"])
def test_a_models_beam_search_equals_generate(kind, tmp_path):
    model = tiny(kind)
    model.generation_config.update(num_beams=4, max_length=14, no_repeat_ngram_size=2)
    expected = [generated(model, prompt) for prompt in PROMPTS]
    greedy = [generated(model, prompt, num_beams=1) for prompt in PROMPTS]
    assert expected != greedy
    with serving(model, tmp_path) as omni:
        assert [each.token_ids for each in answers(omni, *map(ask, PROMPTS))] == expected
        deltas, output = streamed(omni, ask(PROMPTS[0], hidden_states=[-1]))
        assert "".join(deltas) == output.text and output.token_ids == expected[0]
        sampled = answers(omni, *(ask(PROMPTS[0], seed, temperature=3) for seed in (1, 2)))
        scored = omni.generate({"prompt": PROMPTS[0]}, params={"w": {"logprobs": True}})
    assert [each.token_ids for each in sampled] == [
        generated(model, PROMPTS[0], seed, do_sample=True, temperature=3.0) for seed in (1, 2)
    ]
    assert scored["w"].token_ids == greedy[0] and "4 beams" in scored.warnings[0]
    with serving(model, tmp_path, generation_config={"num_beams": 1}) as omni:
        assert [each.token_ids for each in answers(omni, *map(ask, PROMPTS))] == greedy


@pytest.mark.parametrize(
    "settings",
    [{"typical_p": 0.3}, {"epsilon_cutoff": 0.05}, {"eta_cutoff": 0.6}, {"top_h": 0.4}],
    ids=str,
)
def test_a_models_cutoff_leaves_the_tokens_that_generate_leaves(settings):
    model, prompt = tiny(), torch.tensor([[5, 6]])
    model.generation_config.update(do_sample=True, temperature=0.8, top_k=20, **settings)
    made = model.generate(
        prompt, max_new_tokens=1, output_scores=True, return_dict_in_generate=True
    )
    left = set(made.scores[0][0].isfinite().nonzero().flatten().tolist())
    config, logits = model.generation_config, model(prompt).logits[0, -1]
    samplers = [Sampler(TextRequest(seed=n), Sequence([5, 6]), config, 64) for n in range(300)]
    drawn = set(sample(logits.repeat(300, 1), samplers, config))
    assert drawn == left and len(left) < 20


@pytest.mark.parametrize("others", [{}, {"min_new_tokens": 1, "prompt_lookup_num_tokens": 2}])
def test_a_models_length_and_stop_strings_are_a_requests_defaults(others, tmp_path):
    model = tiny()
    tokens = generated(model, PROMPTS[0], max_new_tokens=9)
    model.generation_config.update(max_new_tokens=7, stop_strings=[f" w{tokens[2]}"], **others)
    with serving(model, tmp_path) as omni:
        stopped, cut, whole = answers(
            omni, ask(PROMPTS[0]), ask(PROMPTS[0], stop=[]), ask(PROMPTS[0], stop=[], max_tokens=9)
        )
    assert stopped.token_ids == tokens[:3]
    assert (cut.token_ids, whole.token_ids) == (tokens[:7], tokens)


PROCESSED = [
    {"sequence_bias": [[[7], 3.0], [[7, 9], 9.0]], "repetition_penalty": 1.4},
    {"no_repeat_ngram_size": 1, "bad_words_ids": [[12], [30, 31]], "forced_eos_token_id": 2},
    {"suppress_tokens": [*range(8, 50)], "begin_suppress_tokens": [*range(50, 60)]},
    {"sequence_bias": [[[2], 20.0]], "min_new_tokens": 5, "encoder_repetition_penalty": 3.0},
    {"exponential_decay_length_penalty": (3, 1.9), "encoder_no_repeat_ngram_size": 1},
    {"guidance_scale": 3.0},
]


@pytest.mark.parametrize(
    ("kind", "settings"),
    [*(("llama", each) for each in PROCESSED), ("mamba", PROCESSED[1]), ("t5", PROCESSED[3])],
    ids=str,
)
def test_a_models_logits_processors_apply_in_shared_steps(kind, settings, tmp_path):
    model = tiny(kind)
    model.generation_config.update(max_new_tokens=12, eos_token_id=2)
    plain = [generated(model, prompt) for prompt in PROMPTS]
    model.generation_config.update(**settings)
    expected = [generated(model, prompt) for prompt in PROMPTS]
    assert expected != plain
    with serving(model, tmp_path) as omni:
        results = together(omni, [*map(ask, PROMPTS)])
        packs = kind == "llama" and "guidance_scale" not in settings
        assert omni.health()["w"][0].mode == ("packed" if packs else "layers")
    assert [result["w"].token_ids for result in results] == expected
    assert results[0].stats["w"].largest_batch == 2


def test_a_request_whose_every_token_is_banned_fails_alone(tmp_path):
    model = tiny()
    model.generation_config.update(max_new_tokens=3, suppress_tokens=[8, 9])
    with serving(model, tmp_path) as omni:
        banned, other = answers(omni, ask("w5", choices=["w8", "w9"]), ask([5, 6]))
    assert isinstance(banned, StageError) and "no token that may come next" in str(banned)
    assert other.token_ids == generated(model, [5, 6])


def test_without_max_tokens_an_answer_runs_to_the_context_limit(tmp_path):
    with serving(tiny(max_position_embeddings=400), tmp_path) as omni:
        result = omni.generate({"prompt": [5, 6]}, params={"w": {"ignore_eos": True}})
    assert (result["w"].usage.total_tokens, result["w"].finish_reason) == (400, "length")
    assert result.warnings == ["stage 'w': the text was cut at max_model_len (400 tokens)"]


def test_an_end_that_the_model_forces_at_max_tokens_is_reported_as_a_cut(tmp_path):
    model = tiny()
    model.generation_config.update(forced_eos_token_id=2, max_new_tokens=3)
    with serving(model, tmp_path) as omni:
        (cut,) = answers(omni, ask([5, 6]))
    assert (cut.token_ids, cut.finish_reason) == (generated(model, [5, 6]), "length")


def test_a_setting_that_cannot_be_applied_is_refused_until_it_is_turned_off(tmp_path):
    model = tiny()
    model.generation_config.update(max_time=5.0, token_healing=True)
    with pytest.raises(ConfigError, match="cannot apply max_time, token_healing"):
        serving(model, tmp_path).start()
    with pytest.raises(ConfigError, match="did you mean 'max_time'"):
        serving(model, tmp_path, generation_config={"max_tim": None}).start()
    off = {"max_time": None, "token_healing": None}
    with serving(model, tmp_path, generation_config=off) as omni:
        assert omni.health()["w"][0].mode == "packed"


def test_a_setting_that_transformers_adds_is_refused(monkeypatch):
    stock = hf.GenerationConfig.__init__

    def newer(self, **kwargs):
        self.novelty = kwargs.pop("novelty", None)
        stock(self, **kwargs)

    monkeypatch.setattr(hf.GenerationConfig, "__init__", newer)
    apply_overrides(hf.GenerationConfig(**hf.GenerationConfig._get_default_generation_params()), {})
    with pytest.raises(ConfigError, match="cannot apply novelty"):
        apply_overrides(hf.GenerationConfig(novelty=0.5), {})


@pytest.fixture(scope="module")
def writer(tmp_path_factory):
    tokenizer = words()
    tokenizer.add_tokens(["<extra>"])
    with serving(tiny(), tmp_path_factory.mktemp("writer"), tokenizer) as omni:
        yield omni


@pytest.mark.parametrize(
    ("request_", "told"),
    [
        (ask("w5 <extra>"), "prompt: it has the token 64"),
        (ask("w5", choices=["w6", "<extra>"]), "choices: the model lacks their token 64"),
        (ask("w5", stop=["w"] * 1025), "stop"),
        (ask("w5", stop="w" * 1025), "stop"),
        (ask("w5", choices=["w"] * 10_001), "choices: expected 1 to 10000"),
        (ask("w5", choices=["w" * 250_001]), "over the limit of 250000"),
    ],
)
def test_a_token_that_the_model_lacks_or_a_list_over_its_limit_is_refused(writer, request_, told):
    (refusal,) = answers(writer, request_)
    assert isinstance(refusal, InvalidRequest) and told in str(refusal)


def test_penalties_and_bias(writer):
    model, prompt, count = tiny(), PROMPTS[0], 24

    def asking(**params):
        return ask(prompt, max_tokens=count, ignore_eos=True, **params)

    def stock(**settings):
        return generated(model, prompt, max_new_tokens=count, eos_token_id=None, **settings)

    def penalised(presence, frequency):
        def penalty(seen, scores):
            counts = torch.bincount(seen[0, len(prompt) :], minlength=scores.shape[1])
            return scores - presence * (counts > 0) - frequency * counts

        return stock(logits_processor=[penalty])

    outputs = answers(
        writer,
        asking(),
        asking(repetition_penalty=1.8),
        asking(presence_penalty=0.5),
        asking(frequency_penalty=0.5),
        asking(logit_bias={"50": 100}),
    )
    expected = [stock(), stock(repetition_penalty=1.8), penalised(0.5, 0), penalised(0, 0.5)]
    assert len(set(map(tuple, expected))) == 4
    assert [output.token_ids for output in outputs] == [*expected, [50] * count]


def test_a_prefix_is_shared_only_under_one_salt(writer):
    def cached(salt):
        short = {"w": {"max_tokens": 1}}
        return writer.generate("w9 w8 w7 w6", params=short, cache_salt=salt)[
            "w"
        ].usage.cached_tokens

    assert [cached(salt) for salt in ("a", "a", "b", "b", None, None)] == [0, 3, 0, 3, 0, 3]


@pytest.mark.parametrize(
    ("kind", "maker", "told"),
    [
        ("bert", hf.AutoModelForMaskedLM, "it is an encoder"),
        ("bert", hf.AutoModel, "the checkpoint lacks"),
        ("llama", hf.AutoModel, "such as lm_head.weight"),
    ],
)
def test_a_model_without_a_trained_head_gives_only_hidden_states(kind, maker, told, tmp_path):
    model = tiny(kind, maker)
    with serving(model, tmp_path) as omni:
        refusal, read = answers(omni, ask([5, 6]), ask([5, 6], max_tokens=0, hidden_states=[-1]))
    assert isinstance(refusal, InvalidRequest) and told in str(refusal)
    expected = model.base_model(torch.tensor([[5, 6]])).last_hidden_state
    torch.testing.assert_close(read.hidden_states[0], expected)


def test_a_checkpoint_that_lacks_a_layer_does_not_load(tmp_path):
    with pytest.raises(ConfigError, match=r"lacks 9 weights .* model.layers.2"):
        serving(tiny(), tmp_path, load_kwargs={"num_hidden_layers": 3}).start()


@pytest.mark.parametrize(
    ("kind", "settings", "mode"),
    [
        ("llama", {}, "packed"),
        ("t5", {}, "layers"),
        ("llama", {"suppress_tokens": [3], "remove_invalid_values": True}, "packed"),
        ("llama", {"num_beams": 2}, "layers"),
    ],
)
def test_a_nan_fails_only_its_own_request(kind, settings, mode, tmp_path):
    model = tiny(kind)
    model.generation_config.update(max_new_tokens=3, **settings)
    overflowing = {"prompt_embeds": torch.full((2, 32), 1e300, dtype=torch.float64)}
    reading = {"w": {"max_tokens": 0, "hidden_states": [-1]}}
    with serving(model, tmp_path) as omni:
        assert omni.health()["w"][0].mode == mode
        *bad, good = answers(omni, overflowing, Request(overflowing, 0, reading), ask([5, 6]))
    assert all(isinstance(each, StageError) and "NonFiniteOutput" in str(each) for each in bad), bad
    assert good.token_ids == generated(model, [5, 6])


def test_a_completion_keeps_its_leading_space_and_a_chat_answer_has_none(tmp_path):
    tokens = ["<unk>", "<s>", "</s>", "▁", "a", "▁a", "▁left"]
    tokenizer = hf.LlamaTokenizer(vocab={p: n for n, p in enumerate(tokens)}, merges=[("▁", "a")])
    tokenizer.chat_template = "{{ messages[0].content }}"
    left = {"max_tokens": 2, "logit_bias": {6: 100}}
    with serving(tiny(), tmp_path, tokenizer) as omni:
        read = (ask("a", raw=raw, max_tokens=0, return_kv_cache=True) for raw in (True, False))
        handed = [Request({"kv_cache": e.kv_cache}, 0, {"w": left}) for e in answers(omni, *read)]
        direct = [ask("a", raw=raw, **left) for raw in (True, False)]
        texts = [each.text for each in answers(omni, *direct, *handed)]
    assert texts == [" left left", "left left"] * 2
