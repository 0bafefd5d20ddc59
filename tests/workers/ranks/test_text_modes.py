"""`tensor` and `expert` on gloo ranks, against stock `generate` in one process."""

import pytest

from omnistage import ConfigError, InvalidRequest
from tests.support import SMOL, together
from tests.support.ranks import WITNESS
from tests.support.text import (
    PROMPTS,
    SHAPE,
    SMALL_VOCAB,
    TINY,
    Stock,
    answers,
    ask,
    save_tiny,
    serve,
    streamed,
)

pytestmark = pytest.mark.system
EXPERTS = SHAPE | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 512}


@pytest.fixture(autouse=True)
def mixture(monkeypatch):
    monkeypatch.setitem(TINY, "Qwen3Moe", (EXPERTS, "packed"))


def test_ranks_preempt_the_same_request(tmp_path):
    stock = Stock(folder := save_tiny("Qwen3", tmp_path, vocab_size=SMALL_VOCAB))
    with serve(folder, parallel={"tensor": 2}, kv_cache_memory=80 * 128) as omni:  # 80 tokens
        results = together(omni, [ask(PROMPTS[at], max_tokens=40) for at in (0, 2, 4)])
        assert omni.health()["w"][0].restarts == 0
    assert [r["w"].token_ids for r in results] == [
        stock.greedy(PROMPTS[at], 40) for at in (0, 2, 4)
    ]
    assert results[0].stats["w"].largest_batch == 3


def check(omni, stock):
    requests = [ask(prompt, max_tokens=10, temperature=0) for prompt in PROMPTS]
    made = [output.token_ids for output in answers(omni, *requests)]
    assert made == [stock.greedy(prompt, 10) for prompt in PROMPTS]


@pytest.mark.parametrize(
    ("name", "parallel"),
    [
        ("Qwen3", {"tensor": 2}),
        ("Qwen3Moe", {"expert": 2}),
        ("Qwen3Moe", {"tensor": 2, "expert": 2}),
    ],
    ids=str,
)
def test_sharded_ranks_write_what_one_would(name, parallel, tmp_path):
    stock = Stock(folder := save_tiny(name, tmp_path, vocab_size=SMALL_VOCAB))
    weights = dict(stock.model.named_parameters())
    split = sum(w.nbytes for n, w in weights.items() if "experts" in n or "tensor" in parallel)
    with serve(folder, parallel=parallel, worker_extension=WITNESS) as omni:
        check(omni, stock)
        results = together(omni, [ask(prompt, max_tokens=20) for prompt in PROMPTS])
        assert max(result.stats["w"].largest_batch for result in results) >= 3
        (replica,) = omni.health()["w"]
        whole = sum(weight.nbytes for weight in weights.values())
        assert replica.mode == "packed" and len(replica.ranks) == 2
        assert all(rank.weight_bytes < whole - 0.45 * split for rank in replica.ranks)

        sampled = ask(PROMPTS[0], seed=5, max_tokens=20, temperature=1)
        deltas, alone = streamed(omni, sampled)
        assert "".join(deltas) == alone.text == answers(omni, sampled, ask("Hi"))[0].text

        before = stock.greedy(PROMPTS[0], 10)
        omni.update_weights("w", {n: w.data.neg_() for n, w in weights.items() if ".1." in n})
        assert stock.greedy(PROMPTS[0], 10) != before
        check(omni, stock)
        for _ in ("from its files", "from the copy that is kept of edited weights"):
            omni.sleep("w", 2)
            omni.wake_up("w")
            check(omni, stock)
            # If only that rank dropped its prefix cache, their forwards would differ in length.
            omni.collective_rpc("w", "touch", rank=1)
            check(omni, stock)
        if "tensor" in parallel:
            with pytest.raises(InvalidRequest, match="each rank holds only its own heads"):
                omni.generate("Hi", params={"w": {"return_kv_cache": True}})
        assert omni.health()["w"][0].restarts == 0


def test_a_real_model_on_three_ranks_frees_all_their_bytes_in_sleep():
    stock = Stock(SMOL)
    whole = sum(weight.nbytes for weight in stock.model.parameters())
    with serve(SMOL, parallel={"tensor": 3}) as omni:
        check(omni, stock)
        held = [rank.weight_bytes for rank in omni.health()["w"][0].ranks]
        assert max(held) < 0.34 * whole
        (ack,) = omni.sleep("w", 2)
        assert ack.freed_bytes > 2 * max(held)


@pytest.mark.parametrize(
    ("parallel", "cause"),
    [
        ({"tensor": 2}, "parallel.tensor: the model has 9 attention heads, which cannot be split"),
        ({"expert": 2}, "parallel.expert: transformers has no `base_model_ep_plan` for 'llama'"),
    ],
    ids=["heads", "dense"],
)
def test_a_degree_that_does_not_fit_the_model_is_refused_at_start(parallel, cause):
    with pytest.raises(ConfigError, match=cause):
        serve(SMOL, parallel=parallel).start()
