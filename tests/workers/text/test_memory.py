"""The KV budget bounds the bytes that are really held, and running out of it changes no output."""

import time

import pytest
from msgspec import structs

from omnistage import InvalidRequest, TextDelta
from omnistage.workers.text.engine import TextEngine
from tests.support import together
from tests.support.text import answers
from tests.support.text_models import asking, greedy, prompt_of, serving, tiny

TOKEN, PAGE = 256, 8  # The bytes of a tiny model's token, and the tokens of a page.


@pytest.fixture
def preempted(monkeypatch):
    """The priority of each request that is preempted. Every step also checks the budget."""
    priorities, preempt, step = [], TextEngine.preempt, TextEngine.step

    def noting(self, job):
        priorities.append(job.submit.priority)
        preempt(self, job)

    def checking(self, jobs):
        step(self, jobs)
        assert self.methods["kv_cache_bytes"]() <= self._options.kv_cache_memory

    monkeypatch.setattr(TextEngine, "preempt", noting)
    monkeypatch.setattr(TextEngine, "step", checking)
    return priorities


def test_a_long_prompt_beside_short_ones_takes_only_its_own_pages(tmp_path):
    prompts = [prompt_of(1500), *(prompt_of(4, seed) for seed in range(15))]
    with serving(tiny(), tmp_path, prefix_reuse=False) as omni:
        answers(omni, *(asking(prompt, 20) for prompt in prompts))
        (held,) = omni.rpc("w", "kv_cache_bytes")
    tokens = sum(len(prompt) + 20 + PAGE for prompt in prompts)
    assert 1500 * TOKEN < held <= 1.25 * tokens * TOKEN  # Storage grows by a quarter at a time.


def test_requests_share_the_pages_of_a_common_prefix(tmp_path, preempted):
    model, prompts = tiny(), [prompt_of(403) + prompt_of(3, seed) for seed in range(1, 7)]
    with serving(model, tmp_path, kv_cache_memory=800 * TOKEN) as omni:
        results = together(omni, [asking(prompt, 12) for prompt in prompts])
    assert [r["w"].token_ids for r in results] == [greedy(model, p, 12) for p in prompts]
    assert results[0].stats["w"].largest_batch == 6 and not preempted


def test_a_sliding_window_frees_its_pages_unless_the_cache_is_returned(tmp_path, preempted):
    model, prompt = tiny("mistral", sliding_window=16), prompt_of(900)
    with serving(model, tmp_path, kv_cache_memory=200 * TOKEN) as omni:
        returning = (asking(prompt[:n], 0, return_kv_cache=True) for n in (150, 900))
        long, whole, refusal = answers(omni, asking(prompt, 30), *returning)
        (resumed,) = answers(
            omni, structs.replace(asking([], 9), inputs={"kv_cache": whole.kv_cache})
        )
    assert long.token_ids == greedy(model, prompt, 30)
    assert whole.kv_cache["keys"].shape[3] == 150
    assert resumed.token_ids == greedy(model, prompt[:150], 9)
    assert isinstance(refusal, InvalidRequest) and "is 200 tokens" in str(refusal)


MIXED = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"], "head_dim": 8}


@pytest.mark.parametrize(
    ("kind", "settings", "tokens"),
    [
        ("llama", {}, 150),
        ("gemma2", MIXED, 120),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}, 80),
        ("t5", {}, 300),
    ],
)
def test_the_lowest_priority_is_preempted_and_resumes_with_the_same_output(
    kind, settings, tokens, tmp_path, preempted
):
    model = tiny(kind, **settings)
    requests = [asking(prompt_of(10, n), 60, n % 2, temperature=1.5) for n in range(3)]
    with serving(model, tmp_path, kv_cache_memory=tokens * TOKEN, prefix_reuse=False) as omni:
        alone = [answers(omni, request)[0] for request in requests]
        assert not preempted
        results = together(omni, requests)
    assert [result["w"] for result in results] == alone
    assert set(preempted) == {0} and results[1].stats["w"].largest_batch == 3


def test_a_preempted_stream_repeats_nothing(tmp_path, preempted, monkeypatch):
    step = TextEngine.step  # The stream is slow until it has been preempted.
    monkeypatch.setattr(
        TextEngine, "step", lambda *a: time.sleep(0.02 * (not preempted)) or step(*a)
    )
    model, low, high = tiny(), asking(prompt_of(5), 300), asking(prompt_of(300, 1), 3, priority=1)
    with (
        serving(model, tmp_path, kv_cache_memory=320 * TOKEN) as omni,
        omni.stream(low.inputs, params=low.params) as events,
    ):
        first = [next(events) for _ in range(20)]
        (urgent,) = answers(omni, high)
        *rest, result = events
    assert preempted == [0] and urgent.token_ids == greedy(model, high.inputs["prompt"], 3)
    assert "".join(e.text for e in first + rest if isinstance(e, TextDelta)) == result["w"].text
    assert result["w"].token_ids == greedy(model, low.inputs["prompt"], 300)
