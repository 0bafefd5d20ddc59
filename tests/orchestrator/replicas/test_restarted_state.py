"""A new replica serves what its siblings do: the same weights, and the state that RPCs set."""

import asyncio
import hashlib
import shutil
from pathlib import Path

import httpx2 as httpx
import huggingface_hub
import pytest
import torch
import transformers as hf
from huggingface_hub.utils import _http
from msgspec import structs
from peft import LoraConfig, get_peft_model
from tokenizers import Tokenizer, models, pre_tokenizers

from omnistage import ConfigError, InvalidRequest, Orchestrator, StageError
from omnistage.orchestrator.replicas import journal
from omnistage.stages.launch.standby import Standby
from tests.support import PAINTER, ROOT, soon, states, task_models

pytestmark = pytest.mark.anyio
STEPS = ROOT / "tests" / "support" / "fragile_steps.py"
OLD, NEW = "a" * 40, "b" * 40


def llama(seed):
    torch.manual_seed(seed)
    sizes = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1}
    config = hf.LlamaConfig(
        **sizes, num_attention_heads=2, initializer_range=0.2, eos_token_id=None
    )
    return hf.LlamaForCausalLM(config).eval()


def greedy(model):
    return model.generate(torch.tensor([[5, 6]]), max_new_tokens=6, do_sample=False)[0, 2:].tolist()


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Two models and two adapters of the first, each as its folder and its greedy tokens."""
    words = Tokenizer(models.WordLevel({f"w{n}": n for n in range(64)}, unk_token="w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    found = {}
    for seed, name in enumerate(["old", "new", "old_lora", "new_lora"]):
        folder, model = tmp_path_factory.mktemp(name), llama(seed if seed < 2 else 0)
        if name.endswith("lora"):
            torch.manual_seed(seed)
            lora = LoraConfig(target_modules=["v_proj"], init_lora_weights=False, lora_alpha=64)
            model = get_peft_model(model, lora).eval()
        model.save_pretrained(folder)
        hf.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
        found[name] = folder, greedy(model)
    assert len({tuple(tokens) for _, tokens in found.values()}) == 4
    return found


def writer(model, **options):
    stage = {"type": "text", "model": str(model), "device": "cpu", "inline": True}
    defaults = {"temperature": 0, "max_tokens": 6}
    return Orchestrator({"stages": {"f": stage | {"defaults": defaults} | options}})


async def tokens(omni, **params):
    return (await omni.generate("w5 w6", params={"f": params}))["f"].token_ids


async def crash(omni):
    omni._pipeline.pools["f"].replicas[0].client.kill("was killed")
    await soon(lambda: states(omni)[0] in ("ready", "failed"), 120)


def overwrite(file, source):
    with file.open("r+b") as target:
        target.write(source.read_bytes())


async def test_local_weights_change_only_at_an_explicit_restart(saved, tmp_path):
    (old, before), (new, after) = saved["old"], saved["new"]
    folder = shutil.copytree(old, tmp_path / "model")
    async with writer(folder, max_restarts=1) as omni:
        shutil.copytree(new, folder / "checkpoint-500")
        await crash(omni)
        overwrite(folder / "model.safetensors", new / "model.safetensors")
        assert await tokens(omni) == before
        with pytest.raises(ConfigError, match="have changed since"):
            await omni.scale("f", 2)
        await crash(omni)
        [replica] = omni.health()["f"]
        assert replica.state == "failed" and "have changed since" in replica.reason
        await omni.restart("f")
        assert await tokens(omni) == after and omni.health()["f"][0].revision != replica.revision
        await crash(omni)
        assert await tokens(omni) == after


async def test_waking_notices_one_changed_value_in_the_checkpoint(saved, tmp_path):
    folder, model = shutil.copytree(saved["old"][0], tmp_path / "model"), llama(0)
    async with writer(folder) as omni:
        await omni.sleep("f", level=2)
        model.lm_head.weight.data[0, 1:3] *= -1
        model.save_pretrained(folder)
        with pytest.raises(InvalidRequest, match=r"These differ: lm_head\.weight$"):
            await omni.wake_up("f")


class Hub:
    """Answers huggingface_hub's requests in this process, from folders."""

    def __init__(self):
        self.commits, self.main, self.refusal = {}, OLD, None

    def __call__(self, request):
        if self.refusal:
            return httpx.Response(self.refusal)
        parts = request.url.path.removeprefix("/api/models").strip("/").split("/")
        _, name, route, revision, *rest = parts if parts[2:] else [*parts, "revision", "main"]
        commit = self.main if revision == "main" else revision
        folder, headers = self.commits[name, commit], {"x-repo-commit": commit}
        files = {str(f.relative_to(folder)): f for f in folder.rglob("*") if f.is_file()}
        if route == "revision":
            siblings = [{"rfilename": each} for each in files]
            return httpx.Response(200, json={"id": name, "sha": commit, "siblings": siblings})
        if route == "tree" and not rest:
            sizes = {path: file.stat().st_size for path, file in files.items()}
            listed = [
                {"type": "file", "path": p, "size": n, "oid": commit} for p, n in sizes.items()
            ]
            return httpx.Response(200, json=listed)
        if (path := "/".join(rest)) not in files:
            return httpx.Response(404, headers=headers | {"x-error-code": "EntryNotFound"})
        etag = hashlib.sha256(files[path].read_bytes()).hexdigest()
        return httpx.Response(
            200, headers=headers | {"etag": etag}, content=files[path].read_bytes()
        )


@pytest.fixture
def hub(saved, tmp_path, monkeypatch):
    hub = Hub()
    for commit, age in ((OLD, "old"), (NEW, "new")):
        hub.commits["model", commit] = saved[age][0]
        hub.commits["lora", commit] = saved[f"{age}_lora"][0]
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    huggingface_hub.set_client_factory(lambda: httpx.Client(transport=httpx.MockTransport(hub)))
    yield hub
    huggingface_hub.set_client_factory(_http.default_client_factory)


async def test_restarts_keep_the_first_commit_of_a_model_and_of_its_adapters(hub, saved):
    async with writer("ours/model", lora_path="ours/lora") as omni:
        await omni.add_lora("f", "added", "ours/lora")
        hub.main = NEW
        for restart in (crash(omni), omni.restart("f")):
            await restart
            assert omni.health()["f"][0].revision == f"{OLD}+{OLD}"
            assert await tokens(omni, lora={}) == saved["old"][1]
            assert await tokens(omni) == await tokens(omni, lora="added") == saved["old_lora"][1]


async def test_a_replica_that_began_after_a_push_is_replaced(hub, saved):
    async with writer("ours/model") as omni:
        hub.main = NEW
        record = omni._pipeline.pools["f"].desired
        pins, record.pins = record.pins, {}  # as for a replica launched beside the first
        replica = omni._pipeline.pools["f"].replica_set._add()
        record.pins = pins
        await replica.settled()
        assert [(each.revision, each.restarts) for each in omni.health()["f"]] == [
            (OLD, 0),
            (OLD, 1),
        ]


@pytest.mark.parametrize("status", [403, 429])
async def test_a_cached_model_loads_and_restarts_while_the_hub_refuses(hub, saved, caplog, status):
    async with writer("ours/model"):
        hub.refusal = status
    async with writer("ours/model") as omni:
        await crash(omni)
        assert await tokens(omni) == saved["old"][1]
    assert f"the hub answered {status} for ours/model" in caplog.text
    with pytest.raises(StageError, match=str(status)):
        await writer("ours/lora").start()


async def test_a_text_stages_standby_asks_the_hub_nothing(hub, saved, monkeypatch):
    def as_a_standby(_, load, kind):
        return kind.for_replica(structs.replace(load, downloaded=True))

    async with writer("ours/model") as omni:
        monkeypatch.setattr(Standby, "take", as_a_standby)  # An inline stage has none of its own.
        asked = []
        transport = httpx.MockTransport(lambda request: asked.append(request) or hub(request))
        huggingface_hub.set_client_factory(lambda: httpx.Client(transport=transport))
        await crash(omni)
        assert await tokens(omni) == saved["old"][1]
        assert asked == []
        await omni.add_lora("f", "added", "ours/lora")
        assert await tokens(omni, lora="added") == saved["old_lora"][1]


@pytest.mark.parametrize(("kind", "name"), [("task", "classifier"), ("embedding", "embedder")])
async def test_other_cached_models_load_while_the_hub_refuses(hub, tmp_path, kind, name):
    hub.commits[name, OLD] = Path(task_models.saved(name, tmp_path))
    config = {"stages": {"f": {"type": kind, "model": f"ours/{name}", "inline": True}}}
    outputs = []
    for hub.refusal in (None, 429):
        async with Orchestrator(config) as omni:
            outputs.append(repr((await omni.generate("a cat"))["f"]))
    assert outputs[0] == outputs[1]


async def test_a_component_keeps_its_commit_while_the_hub_moves_on_or_refuses(hub, tmp_path):
    broken = shutil.copytree(PAINTER / "vae", tmp_path / "broken")
    (broken / "diffusion_pytorch_model.safetensors").write_bytes(b"not weights")
    hub.commits |= {("painter", commit): PAINTER for commit in (OLD, NEW)}
    hub.commits |= {("vae", OLD): PAINTER / "vae", ("vae", NEW): broken}
    stage = {"type": "diffusion", "model": "ours/painter", "device": "cpu", "inline": True}
    stage |= {"max_batch_size": 1, "components": {"vae": {"model": "ours/vae"}}}
    stage |= {"restart_backoff": 0}
    async with Orchestrator({"stages": {"f": stage}}) as omni:
        for hub.main, hub.refusal in ((NEW, None), (NEW, 429)):
            await crash(omni)
            [replica] = omni.health()["f"]
            assert (replica.state, replica.revision) == ("ready", f"{OLD}+{OLD}"), replica.reason


def scale():
    stage = {"type": "function", "call": f"{STEPS}:Scale", "inline": True}
    return Orchestrator({"stages": {"f": stage}})


async def test_the_rpcs_that_changed_an_object_are_made_again_and_no_others(tmp_path):
    async with scale() as omni:
        await omni.rpc("f", "times", 10)
        await omni.rpc("f", "log", tmp_path / "log")
        with pytest.raises(StageError, match="ValueError"):
            await omni.rpc("f", "times", 3, "half-way")
        await crash(omni)
        await omni.restart("f")
        result = await omni.generate({"number": 2})
    assert result["f"].value == 60 and not result.warnings
    assert (tmp_path / "log").read_text() == "[10]\n"


async def test_an_rpc_that_waits_for_a_new_replica_reaches_it_once(tmp_path):
    async with scale() as omni:
        omni._pipeline.pools["f"].replica_set._add()
        await omni.rpc("f", "times", 10)
        await omni.rpc("f", "log", tmp_path / "log")
    assert (tmp_path / "log").read_text() == "[10]\n[10]\n"


@pytest.mark.parametrize("cause", ["could not be called again", "came to over 1 calls"])
async def test_state_that_cannot_be_restored_is_reported_until_a_restart(
    tmp_path, monkeypatch, cause
):
    monkeypatch.setattr(journal, "MAX_CALLS", 1)
    (file := tmp_path / "factor").write_text("10")
    async with scale() as omni:
        await omni.rpc("f", "read", file)
        if "over" in cause:
            await omni.rpc("f", "times", 2)
        file.write_text("300")
        assert not (await omni.generate({"number": 2})).warnings
        await crash(omni)
        [warning] = (await omni.generate({"number": 2})).warnings
        assert cause in warning and cause in omni.health()["f"][0].reason
        await omni.restart("f")
        assert not (await omni.generate({"number": 2})).warnings


async def test_edits_and_weight_updates_are_made_again_in_their_order(saved):
    ones = {"lm_head.weight": torch.ones(64, 32)}
    async with writer(saved["old"][0], worker_extension=f"{STEPS}:Edits") as omni:
        await omni.rpc("f", "add", 100)
        await omni.update_weights("f", ones)
        await omni.rpc("f", "add", 2)
        await crash(omni)
        assert await omni.rpc("f", "first") == [3] and not omni.health()["f"][0].reason
        await omni.update_weights("f", {"model.norm.weight": torch.ones(32)})
        await crash(omni)
        assert "'add' was called between" in omni.health()["f"][0].reason


async def test_weights_that_change_while_they_are_read_are_refused(saved):
    weights = {"lm_head.weight": torch.ones(64, 32)}
    async with writer(saved["old"][0]) as omni:
        update = asyncio.create_task(omni.update_weights("f", weights))
        await asyncio.sleep(0)
        weights["lm_head.weight"] += 1
        with pytest.raises(InvalidRequest, match="changed while they were being read"):
            await update
        assert await tokens(omni) == saved["old"][1]
