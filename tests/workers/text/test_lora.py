"""Expected tokens come from stock `generate`, under peft's own model."""

import json
import shutil

import pytest
from peft import IA3Config, get_peft_model
from safetensors.torch import load_file, save_file

from omnistage import ConfigError, InvalidRequest, TextDelta
from tests.support import SMOL, together
from tests.support.text import PROMPTS, SMALL_VOCAB, Stock, answers, ask, save_tiny
from tests.support.text_lora import GREEDY, KINDS, expected, save_adapter, tokens, writer


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tiny("Qwen3", tmp_path_factory.mktemp("model"), vocab_size=SMALL_VOCAB)


@pytest.fixture(scope="module")
def folders(model, tmp_path_factory):
    root = tmp_path_factory.mktemp("adapters")
    return {
        name: save_adapter(model, root / name, seed, **config)
        for seed, (name, config) in enumerate(KINDS.items())
    }


def loaded(omni):
    return {name for name, each in omni.list_loras("w")[0].items() if each.loaded}


def test_requests_with_different_adapters_each_equal_stock_and_only_equal_ones_share(
    model, folders
):
    choices = [{}, {"a": 1.0}, {"a": 0.3}, {"a": 1.0, "b": 0.5}, {"c": 1.0}]
    choices += [{"embeddings": 1.0}, {"head": 1.0}]
    wanted = [expected(model, folders, choice, PROMPTS[1]) for choice in choices]
    assert len({tuple(each) for each in wanted}) == len(choices)
    with writer(model) as omni:
        for name, folder in folders.items():
            assert omni.add_lora("w", name, folder)[0].unmatched_keys == []
        again = [{"b": 0.5, "a": 1}, "a"]
        results = together(omni, [ask(PROMPTS[1], lora=choice) for choice in choices + again])
        assert [result["w"].token_ids for result in results] == [*wanted, wanted[3], wanted[1]]
        shared = [result.stats["w"].largest_batch for result in results]
        assert shared == [1, 2, 1, 2, 1, 1, 1, 2, 2]
        for name in folders:
            omni.remove_lora("w", name)
        assert omni.list_loras("w") == [{}] and tokens(omni) == wanted[0]


def test_a_prefix_is_reused_only_under_the_same_adapter_and_scale(model, folders):
    with writer(model) as omni:
        omni.add_lora("w", "a", folders["a"])

        def reused(lora):
            return answers(omni, ask(PROMPTS[3], lora=lora))[0].usage.cached_tokens > 0

        choices = [None, "a", "a", {"a": 0.3}, "a"]
        assert [reused(choice) for choice in choices] == [False, False, True, False, True]
        omni.add_lora("w", "a", folders["b"], replace=True)
        assert not reused("a")
        assert tokens(omni, "a") == expected(model, folders, {"b": 1}, PROMPTS[1])


def test_fifty_cycles_of_adapters_never_change_the_plain_output(model, folders):
    with writer(model, defaults=GREEDY | {"max_tokens": 3}, prefix_reuse=False) as omni:
        plain = tokens(omni)
        omni.add_lora("w", "a", folders["a"])
        omni.add_lora("w", "b", folders["b"])
        cycles = [[tokens(omni, x) for x in ("a", {"a": 1, "b": 1}, None)] for _ in range(50)]
        assert cycles == 50 * cycles[:1] and cycles[0][2] == plain not in cycles[0][:2]


def test_the_adapter_at_start_serves_requests_that_choose_none(model, folders):
    half, plain, whole = (
        expected(model, folders, c, PROMPTS[1]) for c in ({"a": 0.5}, {}, {"a": 1})
    )
    with writer(model, lora_path=str(folders["a"]), lora_scale=0.5) as omni:
        assert [tokens(omni, each) for each in (None, {}, "default")] == [half, plain, whole]
        assert omni.list_loras("w")[0]["default"].pinned
        omni.remove_lora("w", "default")
        omni.restart("w")
        assert tokens(omni) == plain and omni.list_loras("w") == [{}]


def test_a_stages_revision_changes_with_its_adapter_at_start(model, folders):
    def revision(**options):
        with writer(model, **options) as omni:
            return omni.health()["w"][0].revision

    a, b, again = (revision(lora_path=str(folders[name])) for name in "aba")
    assert a == again != b and a.startswith(f"{revision()}+")


def test_the_least_recently_used_adapter_is_unloaded_and_comes_back_by_itself(
    model, folders, tmp_path
):
    own = shutil.copytree(folders["b"], tmp_path / "b")
    with writer(model, max_cpu_loras=2) as omni:
        omni.add_lora("w", "a", folders["a"])
        omni.add_lora("w", "b", own / "adapter_model.safetensors")
        shutil.rmtree(own)
        before = tokens(omni, "b")
        tokens(omni, "a")
        omni.add_lora("w", "c", folders["c"])
        assert loaded(omni) == {"a", "c"}
        omni.pin_lora("w", "a")
        tokens(omni, "c")
        assert tokens(omni, "b") == before and loaded(omni) == {"a", "b"}
        with pytest.raises(InvalidRequest, match=r"more than max_cpu_loras \(2\)"):
            tokens(omni, {"b": 1, "c": 1})
        omni.pin_lora("w", "c")
        with pytest.raises(InvalidRequest, match="max_cpu_loras is 2, and a, c are pinned"):
            omni.pin_lora("w", "b")
        omni.pin_lora("w", "c", False)
        omni.restart("w")
        assert {n: each.pinned for n, each in omni.list_loras("w")[0].items()} == {
            "a": True,
            "b": False,
            "c": False,
        }
        assert tokens(omni, "b") == before


def test_an_adapter_in_use_is_spared_and_other_requests_wait_until_it_is_free(model, folders):
    with writer(model, max_cpu_loras=1) as omni:
        omni.add_lora("w", "a", folders["a"])
        params = {"w": {"raw": True, "lora": "a", "max_tokens": 30_000}}
        with omni.stream(PROMPTS[1], params=params) as events:
            assert isinstance(next(events), TextDelta)
            assert not omni.add_lora("w", "b", folders["b"])[0].loaded
            with omni.stream(PROMPTS[1], params={"w": {"raw": True, "lora": "b"}}) as waiting:
                for _ in range(30):
                    next(events)
                assert omni.rpc("w", "jobs") == [2]
                (own,) = omni.rpc("w", "list_loras")
                assert [(each.loaded, each.requests) for each in own.values()] == [(1, 1), (0, 0)]
                omni.abort("request-0")
                *_, result = waiting
        assert result["w"].token_ids == expected(model, folders, {"b": 1}, PROMPTS[1])
        assert loaded(omni) == {"b"}


def edited(source, folder, keys=lambda key: key, **config):
    shutil.copytree(source, folder)
    weights = load_file(source / "adapter_model.safetensors")
    kept = {keys(key): value for key, value in weights.items() if keys(key)}
    save_file(kept, folder / "adapter_model.safetensors")
    settings = json.loads((source / "adapter_config.json").read_text())
    (folder / "adapter_config.json").write_text(json.dumps(settings | config))
    return folder


def test_a_bad_adapter_is_refused_with_its_cause_and_leaves_no_trace(model, folders, tmp_path):
    def other(name, **changes):
        return edited(folders["a"], tmp_path / name, **changes)

    cut = other("cut")
    (cut / "adapter_model.safetensors").write_bytes(b"\0" * 40)
    get_peft_model(Stock(model).model, IA3Config()).save_pretrained(tmp_path / "ia3")
    bare = other("bare")
    (bare / "adapter_config.json").unlink()
    (tmp_path / "empty").mkdir()
    cases = [
        (other("keys", keys=lambda key: key.replace("layers", "blocks")), r"no layer.*blocks\.0"),
        (other("targets", target_modules=["to_q"]), r"match no layer.*q_proj\.lora_A"),
        (other("half", keys=lambda key: "lora_A" in key and key), "no weights for.*lora_B"),
        (other("rank", r=8), r"size mismatch for \S+q_proj\.lora_A\.weight"),
        (other("bias", bias="all"), "bias='all'"),
        (other("pissa", init_lora_weights="pissa"), "init_lora_weights='pissa'"),
        (cut, "cut cannot be loaded"),
        (bare, "adapter_config.json"),
        (tmp_path / "ia3", "IA3, not LORA"),
        (tmp_path / "empty", "expected one file of weights"),
        (tmp_path / "absent", "absent is not a folder or a file"),
    ]
    with writer(model, prefix_reuse=False) as omni:
        omni.add_lora("w", "b", folders["b"])
        before = tokens(omni), tokens(omni, "b")
        for folder, told in cases:
            with pytest.raises(InvalidRequest, match=told):
                omni.add_lora("w", "b", folder, replace=True)
            assert (tokens(omni), tokens(omni, "b")) == before
        with pytest.raises(InvalidRequest, match="pass replace=True"):
            omni.add_lora("w", "b", folders["a"])
        for choice, told in (("bb", "did you mean 'b'"), ({"b": "much"}, "lora.*expected `float`")):
            with pytest.raises(InvalidRequest, match=told):
                tokens(omni, choice)
        assert [each.restarts for each in omni.health()["w"]] == [0]
    with pytest.raises(ConfigError, match=r"lora_path: .*no layer"):
        writer(model, lora_path=str(tmp_path / "keys")).start()
    with pytest.raises(ConfigError, match="lora_scale: has no effect"):
        writer(model, lora_scale=0.5)


def test_a_template_may_still_have_a_field_named_lora(model):
    with writer(model, template="{lora}") as omni:
        result = omni.generate({"lora": PROMPTS[1]}, params={"w": {"raw": True}})
    assert result["w"].token_ids == expected(model, {}, {}, PROMPTS[1])


@pytest.mark.system
@pytest.mark.parametrize(
    ("name", "config"),
    [
        (SMOL, {"target_modules": "all-linear"}),
        (SMOL, {"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens", "lm_head"]}),
        ("openai-community/gpt2", {"target_modules": ["c_attn"], "fan_in_fan_out": True}),
        ("Bloom", {"target_modules": ["query_key_value"]}),  # served in `stock` mode
    ],
)
def test_adapters_on_other_models_equal_stock_also_after_a_deep_sleep(name, config, tmp_path):
    model = save_tiny(name, tmp_path) if name == "Bloom" else name
    size = 0.04 if name == SMOL else 0.3
    folders = {"a": save_adapter(model, tmp_path / "a", size=size, **config)}
    wanted = [expected(model, folders, choice, PROMPTS[1]) for choice in ({}, {"a": 1})]
    assert wanted[0] != wanted[1]
    with writer(model) as omni:
        omni.add_lora("w", "a", folders["a"])
        for _ in range(2):
            both = answers(omni, ask(PROMPTS[1]), ask(PROMPTS[1], lora="a"))
            assert [each.token_ids for each in both] == wanted
            omni.sleep("w", 2)
            omni.wake_up("w")
