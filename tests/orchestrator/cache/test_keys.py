"""What the result cache reuses of model stages: seeds, weights and adapters."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from omnistage import SyncOrchestrator, TextDelta
from tests.support import distance, eventually, function, states
from tests.support.painter import PAINTING, UNBATCHED
from tests.support.task_models import saved
from tests.support.text import PROMPTS, SMALL_VOCAB, Stock, save_tiny
from tests.support.text_lora import GREEDY, KINDS, expected, save_adapter

PROMPT = PROMPTS[1]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tiny("Qwen3", tmp_path_factory.mktemp("model"), vocab_size=SMALL_VOCAB)


@pytest.fixture
def cached(tmp_path):
    return lambda **stages: SyncOrchestrator({"stages": stages, "result_cache": tmp_path / "cache"})


def writer(model, **options):
    return {"type": "text", "model": model, "inline": True, "defaults": GREEDY, **options}


def ask(omni, seed=None, **params):
    result = omni.generate(PROMPT, seed=seed, params={"w": {"raw": True, **params}})
    return result["w"].token_ids, result.stats["w"].reused


def test_greedy_text_is_reused_for_any_seed_and_sampled_text_only_for_its_own(cached, model):
    stock = Stock(model).greedy(PROMPT, GREEDY["max_tokens"], eos_token_id=None)
    with cached(w=writer(model)) as omni:
        assert [ask(omni), ask(omni)] == [(stock, False), (stock, True)]
        again = omni.generate(PROMPT, seed=5, params={"w": {"raw": True}})
        assert again.stats["w"].reused and again["w"].seed == again.params["w"]["seed"] == 5
        sampled, _ = ask(omni, 1, temperature=5)
        assert ask(omni, 1, temperature=5) == (sampled, True)
        assert not ask(omni, 2, temperature=5)[1] and not ask(omni, temperature=5)[1]
    with cached(w=writer(model, reuse=False)) as omni:
        assert ask(omni) == (stock, False)


def test_reused_text_is_one_delta_and_feeds_a_stream_as_before(cached, model):
    edge = {"from": "w.text", "stream": "sentence", "each": True}
    with cached(w=writer(model), f=function("echo", inputs={"prompt": edge})) as omni:
        first = omni.generate(PROMPT)
        with omni.stream(PROMPT) as events:
            *before, again = events
    assert [e.text for e in before if isinstance(e, TextDelta)] == [first["w"].text]
    assert again.outputs["f"] == first.outputs["f"] != [] and again.stats["w"].reused


def test_new_weights_are_a_miss_whether_updated_or_saved_over_the_checkpoint(
    cached, model, tmp_path
):
    own = shutil.copytree(model, tmp_path / "own")
    weights = load_file(own / "model.safetensors")
    name = "model.layers.0.mlp.down_proj.weight"
    other = {
        name: 50 * torch.randn(weights[name].shape, generator=torch.Generator().manual_seed(0))
    }
    with cached(w=writer(own)) as omni:
        before, _ = ask(omni)
        omni.sleep("w", 2)
        omni.wake_up("w")
        assert ask(omni) == (before, True)
        omni.update_weights("w", other, version=0)
        after, was_reused = ask(omni)
        assert after != before and not was_reused and ask(omni) == (after, True)
    with cached(w=writer(own)) as omni:
        assert ask(omni) == (before, True)
    save_file(weights | other, own / "model.safetensors", {"format": "pt"})
    with cached(w=writer(own)) as omni:
        assert ask(omni) == (after, False)


def test_an_adapter_counts_by_its_content_and_only_where_it_is_used(cached, model, tmp_path):
    folders = {n: save_adapter(model, tmp_path / n, i, **KINDS["a"]) for i, n in enumerate("ab")}
    a, b = (expected(model, folders, {name: 1.0}, PROMPT) for name in "ab")
    with cached(w=writer(model)) as omni:
        plain, _ = ask(omni)
        omni.add_lora("w", "style", folders["a"])
        assert [ask(omni, lora="style"), ask(omni)] == [(a, False), (plain, True)]
        omni.add_lora("w", "style", folders["b"], replace=True)
        assert ask(omni, lora="style") == (b, False) and a != b
    with cached(w=writer(model)) as omni:
        omni.add_lora("w", "style", folders["a"])
        assert ask(omni, lora="style") == (a, True)
    with cached(w=writer(model, lora_path=folders["b"])) as omni:
        assert ask(omni) == (b, False)
        omni.remove_lora("w", "default")
        assert ask(omni) == (plain, False)


def test_a_picture_is_reused_for_its_seed_without_waking_the_stage(cached):
    with cached(p=PAINTING | UNBATCHED | {"idle_timeout": 0.1}) as omni:
        first = omni.generate("sea", seed=1)
        eventually(lambda: states(omni, "p") == ["asleep"])
        again = omni.generate("sea", seed=1)
        assert again.stats["p"].reused and states(omni, "p") == ["asleep"]
        assert distance(again["p"].images[0], first["p"].images[0]) == 0
        assert again.params == first.params and not omni.generate("sea", seed=2).stats["p"].reused


@pytest.mark.parametrize(("name", "draws"), [("classifier", False), ("speaker", True)])
def test_a_task_depends_on_the_seed_only_if_its_model_draws(cached, tmp_path, name, draws):
    with cached(t={"type": "task", "model": saved(name, tmp_path), "inline": True}) as omni:
        stats = [omni.generate("the cat", seed=seed).stats["t"] for seed in (1, 1, 2)]
    assert [each.reused for each in stats] == [False, True, not draws]
