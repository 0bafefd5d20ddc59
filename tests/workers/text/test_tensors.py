"""Tensors into and out of a text stage, and prompts in chunks. Expected values come from stock
forwards. The stages are inline, so that a test can see each forward."""

import re

import pytest
import torch
import transformers
from transformers import DynamicCache

from omnistage import InvalidRequest, SyncOrchestrator
from tests.support import together
from tests.support.text import PROMPTS, SMALL_VOCAB, answers, ask, save_tiny, serve, streamed
from tests.support.text_tensors import Reference, close, of

CHUNK = 16


def ids(seed, count):
    return torch.randint(3, 4000, (count,), generator=torch.Generator().manual_seed(seed)).tolist()


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """One of its layers has a sliding window."""
    return save_tiny("Gemma3Text", tmp_path_factory.mktemp("gemma"), vocab_size=SMALL_VOCAB)


@pytest.fixture(scope="module")
def stock(model):
    return Reference(model)


@pytest.fixture(scope="module")
def omni(model):
    with serve(model, device="cpu", inline=True, prefill_chunk=CHUNK, cuda_graphs=False) as omni:
        yield omni


@pytest.fixture
def forwards(monkeypatch):
    """The positions in each packed forward. `crash_at` ends the stage at that one."""

    class Forwards(list):
        crash_at = None

    seen, stock = Forwards(), transformers.Gemma3TextModel.forward

    def forward(self, *args, **kwargs):
        if self.config._attn_implementation.startswith("omnistage"):
            seen.append(kwargs["position_ids"][0].tolist())
            if len(seen) == seen.crash_at:
                raise SystemExit
        return stock(self, *args, **kwargs)

    monkeypatch.setattr(transformers.Gemma3TextModel, "forward", forward)
    return seen


def test_hidden_states_cover_every_token_despite_reuse_chunks_and_neighbours(omni, stock):
    prompt = ids(0, 70)
    answers(omni, of(prompt, max_tokens=1))  # its prefix is cached now
    outputs = answers(
        omni,
        of(ids(1, 3), max_tokens=20),
        of(ids(2, 1100), max_tokens=0, hidden_states=[1]),
        of(prompt, max_tokens=6, hidden_states=[-1, 0, 1, -2]),
        of(prompt, choices=["a long way round", "by the sea"], hidden_states=[2]),
        of(prompt, choices=["a", "a long way"], hidden_states=[2]),
    )
    assert outputs[0].hidden_states is outputs[0].logprobs is outputs[0].kv_cache is None
    assert (outputs[1].text, outputs[1].token_ids) == ("", [])
    assert outputs[2].token_ids == stock.after(prompt, 6)
    asked = [(ids(2, 1100), [1]), (prompt, [-1, 0, 1, -2]), (prompt, [2]), (prompt, [2])]
    for output, (tokens, layers) in zip(outputs[1:], asked, strict=True):
        expected = stock.read(tokens + output.token_ids, logits_to_keep=1).hidden_states
        close(output.hidden_states, [expected[layer] for layer in layers])


def test_logprobs_are_the_models_own_and_tensors_outlast_a_crash(omni, stock, forwards):
    prompt = ids(3, 9)
    wanted = {"top_logprobs": 3, "hidden_states": [-1], "temperature": 2, "repetition_penalty": 2}
    request = of(prompt, 5, max_tokens=8, **wanted)
    _, calm = streamed(omni, request)
    forwards.crash_at = len(forwards) + 5
    deltas, output = streamed(omni, request)
    assert omni.health()["w"][0].restarts == 1
    assert (output.token_ids, "".join(deltas)) == (calm.token_ids, calm.text)
    read = stock.read(prompt + output.token_ids)
    expected = read.logits[0, 8:-1].log_softmax(-1)
    close(output.logprobs, expected[range(8), output.token_ids])
    close([output.top_logprobs, output.top_token_ids], list(expected.topk(3)))
    close(output.hidden_states[0], read.hidden_states[-1])
    (bare,) = answers(omni, of(prompt, max_tokens=2, logprobs=True))
    assert bare.logprobs.shape == (2,) and bare.top_logprobs is None


@pytest.mark.filterwarnings("ignore:Passing `repetition_penalty`")
def test_embeddings_of_one_length_never_share_a_prefix(omni, stock):
    prompts = [stock.embed(ids(seed, 40)) * 1.5 for seed in (4, 5)]
    options = {"max_new_tokens": 8, "repetition_penalty": 1.5}
    expected = [stock.model.generate(inputs_embeds=p, **options)[0].tolist() for p in prompts]
    assert expected[0] != expected[1]
    requests = [
        of({"prompt_embeds": given}, max_tokens=8, repetition_penalty=1.5)
        for given in (prompts[0], prompts[1][0].double().numpy())
    ]
    neighbour, *batched = answers(omni, of(ids(6, 5), max_tokens=12), *requests)
    assert neighbour.token_ids == stock.after(ids(6, 5), 12)
    assert [output.token_ids for output in batched] == expected
    assert [answers(omni, request)[0].token_ids for request in requests] == expected


def test_a_decode_stage_gives_a_single_stages_tokens_and_reads_no_prompt(omni, model, forwards):
    stage = {"type": "text", "model": model, "device": "cpu", "inline": True, "cuda_graphs": False}
    stages = {
        "prefill": stage | {"defaults": {"max_tokens": 0, "return_kv_cache": True}},
        "w": stage | {"inputs": {"kv_cache": "prefill.kv_cache"}},
    }
    settings = [
        {},
        {"temperature": 1.5, "top_k": 0},
        {"temperature": 1, "repetition_penalty": 3, "frequency_penalty": 1},
        {"regex": "[a-f]{40}", "temperature": 1},
    ]
    requests = [of(PROMPTS[i], i, max_tokens=40, **each) for i, each in enumerate(settings)]
    single = answers(omni, *requests)
    with SyncOrchestrator({"stages": stages}) as split:
        forwards.clear()
        results = together(split, requests)
    assert [(r["w"].token_ids, r["w"].text) for r in results] == [
        (output.token_ids, output.text) for output in single
    ]
    assert max(result.stats["w"].largest_batch for result in results) > 1
    first, second = ([result[name].usage for result in results] for name in stages)
    assert [usage.cached_tokens for usage in second] == [o.usage.prompt_tokens for o in single]
    once = sum(usage.prompt_tokens - usage.cached_tokens for usage in first)
    assert sum(map(len, forwards)) == once + sum(usage.completion_tokens - 1 for usage in second)


@pytest.fixture(scope="module")
def cache(omni):
    return answers(omni, of(ids(7, 30), max_tokens=3, return_kv_cache=True))[0].kv_cache


def test_a_cache_goes_on_in_stock_transformers_or_in_a_stage(omni, stock, cache):
    whole = ids(7, 30) + stock.after(ids(7, 30), 9)
    assert cache["tokens"] == whole[:33]
    stocks = DynamicCache(zip(cache["keys"], cache["values"], strict=True), stock.model.config)
    close(stock.read(whole[33:], cache=stocks).logits, stock.read(whole).logits[:, 33:])
    assert answers(omni, of({"kv_cache": cache}, max_tokens=6))[0].token_ids == whole[33:]

    # What is handed over never stands in for the prefix of a prompt with the same tokens.
    other = ids(8, 33)
    answers(omni, of({"kv_cache": cache | {"tokens": other}}, max_tokens=2))
    (honest,) = answers(omni, of(other, max_tokens=4))
    assert (honest.token_ids, honest.usage.cached_tokens) == (stock.after(other, 4), 0)

    given = {"prompt_embeds": stock.embed(ids(7, 30))}
    (read,) = answers(omni, of(given, max_tokens=0, return_kv_cache=True))
    assert answers(omni, of({"kv_cache": read.kv_cache}, max_tokens=9))[0].token_ids == whole[30:]


def test_tensors_that_do_not_fit_are_refused(omni, cache):
    def changed(**parts):
        return of({"kv_cache": cache | parts})

    refusals = {
        r"keys: expected shape \(2, 1, 2, 33, 8\), got \(1,": changed(keys=cache["keys"][:1]),
        r"keys: expected shape \(2, 1, 2, 2, 8\)": changed(tokens=[1, 2], next_position=2),
        "values: they hold NaN or infinity": changed(values=cache["values"] / 0),
        "logits: expected a tensor": changed(logits=None),
        "tokens: expected ids below": changed(tokens=[10**6] * 33),
        "kv_cache: missing `keys`": of({"kv_cache": {}}),
        "kv_cache: cannot go with `prompt`": of({"kv_cache": cache, "prompt": "Hi"}),
        "cannot go with `hidden_states`": of({"kv_cache": cache}, hidden_states=[0]),
        r"expected shape \(1, tokens, 32\), got \(2,": of({"prompt_embeds": torch.ones(2, 3, 32)}),
        "prompt_embeds: expected a tensor": of({"prompt_embeds": [[0.5] * 32]}),
        "the prompt is empty": of({"prompt_embeds": torch.ones(0, 32)}),
        "the model's token ids are below": of([5, 10**6]),
        "layers from -3 to 2": of("Hi", hidden_states=[3]),
        "choices: cannot go with `logprobs`": of("Hi", choices=["a"], logprobs=True),
        "regex: cannot go with `max_tokens: 0`": of(
            "a", regex="a", max_tokens=0, hidden_states=[0]
        ),
    }
    for told, refusal in zip(refusals, answers(omni, *refusals.values()), strict=True):
        assert isinstance(refusal, InvalidRequest) and re.search(told, str(refusal)), refusal


def test_a_cache_from_other_weights_of_the_same_shape_is_refused(cache, tmp_path):
    other = save_tiny(
        "Gemma3Text", tmp_path, lambda model: model.lm_head.weight.data.neg_(), SMALL_VOCAB
    )
    with serve(other, inline=True) as omni, pytest.raises(InvalidRequest, match="from the model"):
        omni.generate({"kv_cache": cache})


def test_a_recurrent_model_gives_what_it_can_and_refuses_the_rest(cache, tmp_path):
    stock, prompt = (
        Reference(model := save_tiny("Mamba", tmp_path, vocab_size=SMALL_VOCAB)),
        ids(9, 12),
    )
    wanted = {"max_tokens": 4, "hidden_states": [-1, 1], "logprobs": True}
    with serve(model, device="cpu", inline=True) as omni:
        *outputs, gives, takes = answers(
            omni,
            of(prompt, **wanted),
            of({"prompt_embeds": stock.embed(prompt)}, **wanted),
            of(prompt, return_kv_cache=True),
            of({"kv_cache": cache}),
        )
    made = stock.after(prompt, 4)
    read = stock.read(prompt + made)
    for output in outputs:
        assert output.token_ids == made
        close(output.hidden_states, [read.hidden_states[-1], read.hidden_states[1]])
        close(output.logprobs, read.logits[0, 11:-1].log_softmax(-1)[range(4), made])
    assert "return_kv_cache: it needs the mode `packed`" in str(gives)
    assert isinstance(takes, InvalidRequest) and "runs as `layers`" in str(takes)


def test_a_stream_is_in_every_step_while_long_prompts_pass_in_chunks(omni, stock, forwards):
    shared = ids(10, 200)
    prompts = [ids(11, 300), *(shared + ids(seed, 20) for seed in (12, 13, 14))]
    endless = {"w": {"max_tokens": 10_000, "ignore_eos": True}}
    with omni.stream({"prompt": ids(15, 400)}, params=endless) as events:
        next(events)
        outputs = answers(omni, *(of(prompt, max_tokens=1) for prompt in prompts))
    assert [output.token_ids for output in outputs] == [stock.after(p, 1) for p in prompts]
    lone, *steps = forwards
    assert len(lone) == 400  # nobody was waiting for it
    assert [max(step) for step in steps] == list(range(400, 400 + len(steps)))
    assert max(map(len, steps)) == 1 + CHUNK
    # What is shared is read once, but for a last chunk that has left the first reader's window.
    assert 0 <= sum(len(step) - 1 for step in steps) - (300 + 200 + 3 * 20) < 2 * CHUNK


def test_prompts_fill_whole_steps_while_nothing_decodes(omni, forwards):
    answers(omni, *(of(ids(seed, 1500), max_tokens=1) for seed in (16, 17)))
    assert sum(map(len, forwards)) == 3000 and max(map(len, forwards)) == 1024
    assert len(forwards) <= 4


def test_a_template_keeps_a_field_that_is_named_like_a_parameter(model, stock):
    with serve(model, device="cpu", inline=True, template="{image}: {regex}") as omni:
        (output,) = answers(omni, ask({"image": "A cat", "regex": "("}, raw=True, max_tokens=4))
    assert output.token_ids == stock.greedy("A cat: (", 4)
