"""Weight updates. Expected outputs come from the stock model with the same weights."""

import asyncio
import functools
import os
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from omnistage import (
    DeadlineExceeded,
    InvalidRequest,
    Orchestrator,
    StageDied,
    TextDelta,
)
from omnistage.transport.values.shared_memory import Pool
from omnistage.workers.model.control.weights import Weights
from tests.support import PAINTER, SMOL, diffusion, distance, eventually, pids, soon, states
from tests.support.painter import UNBATCHED, painter, picture
from tests.support.text import FULL_VOCAB, PROMPTS, SMALL_VOCAB, Stock, answers, ask, save_tiny
from tests.support.text_lora import GREEDY, KINDS, expected, save_adapter, tokens, writer


def save_models(folder, vocab_size):
    """Save a tiny model, and one of the same shape with other weights."""

    def change(model):
        for weight in model.parameters():
            weight.data += 0.2 * torch.randn_like(weight)

    edits = {"old": None, "new": change}
    return [save_tiny("Qwen3", folder / name, edit, vocab_size) for name, edit in edits.items()]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return save_models(tmp_path_factory.mktemp("models"), SMALL_VOCAB)


@functools.cache
def plain(model):
    """Return the stock model's tokens with no adapter."""
    return expected(model, {}, {}, PROMPTS[1])


def shifted(module, amount=0.05):
    torch.manual_seed(0)
    for weight in module.parameters():
        weight.data += amount * weight.data.abs().mean() * torch.randn_like(weight)
    return module.state_dict()


def stock_picture(stock):
    generator = torch.Generator().manual_seed(1)
    return stock.pipe("dawn sky over sea", **stock.defaults, generator=generator).images[0]


def test_a_writer_takes_weights_from_memory_and_from_files_and_reuses_no_old_prefix(
    tmp_path, spool, monkeypatch
):
    old, new = save_models(tmp_path, FULL_VOCAB)  # Large enough for shared memory.
    lent, lend = [], Pool.lend
    monkeypatch.setattr(Pool, "lend", lambda *a: lent.append(lend(*a)) or lent[-1])
    state = Stock(new).model.state_dict()
    with writer(old, max_payload="8MB") as omni:  # less than the whole
        assert tokens(omni) == plain(old) != plain(new)
        (update,) = omni.update_weights("w", state)
        assert (update.stage, update.replica, update.version) == ("w", 0, 1)
        assert update.loaded == list(state)
        shared = sum(loan[0].size for loan in lent if loan)
        assert shared > 0.95 * sum(tensor.nbytes for tensor in state.values())
        (answer,) = answers(omni, ask(PROMPTS[1]))
        assert answer.token_ids == plain(new)
        assert (answer.weight_version, answer.usage.cached_tokens) == (1, 0)

        assert omni.update_weights("w", Path(old) / "model.safetensors")[0].version == 2
        assert tokens(omni) == plain(old)
        omni.update_weights("w", new, version="step-70")
        assert answers(omni, ask(PROMPTS[1]))[0].weight_version == "step-70"
        assert omni.health()["w"][0].weight_version == "step-70"
        assert len(spool()) == len(state)
    assert spool() == []


def test_a_bad_update_names_its_cause_and_changes_nothing(models, spool, tmp_path):
    good = {"model.norm.weight": torch.zeros(32)}
    (tmp_path / "cut.safetensors").write_bytes(
        Path(models[1], "model.safetensors").read_bytes()[:9999]
    )
    save_file(good | {"lm_head.weight": torch.zeros(3, 3)}, tmp_path / "shape.safetensors")
    cases = [
        (good | {"model.norm.weigth": torch.zeros(32)}, "did you mean 'model.norm.weight'"),
        (
            good | {"lm_head.weight": torch.zeros(3, 3)},
            r"has the shape \[4096, 32\], not \[3, 3\]",
        ),
        ({"model.norm.weight": torch.zeros(32, dtype=torch.int64)}, "holds torch.float32"),
        ({"model.norm.weight": [0.0] * 32}, "is a list, not a tensor"),
        ({"model.norm.weight": torch.zeros(32, device="meta")}, "cannot be sent"),
        ({f"x{n}": torch.zeros(1) for n in range(500)}, "and 492 more"),
        ({}, "no weights"),
        (7, "expected a path, or a mapping"),
        (tmp_path / "shape.safetensors", "lm_head.weight has the shape"),
        (tmp_path / "cut.safetensors", "cannot be read as safetensors"),
        (tmp_path / "absent.safetensors", "is not a safetensors file"),
    ]
    with writer(models[0]) as omni:
        for weights, told in cases:
            with pytest.raises(InvalidRequest, match=told):
                omni.update_weights("w", weights)
        (answer,) = answers(omni, ask(PROMPTS[1]))
        assert (answer.token_ids, answer.weight_version) == (plain(models[0]), 0)
        assert spool() == [] and omni.health()["w"][0].restarts == 0


def test_updates_before_and_during_a_deep_sleep_are_there_on_waking(models, tmp_path):
    old, new = models
    folders = {"a": save_adapter(old, tmp_path / "a", **KINDS["b"])}
    first, second = {}, {}
    for name, tensor in Stock(new).model.state_dict().items():
        (first if "mlp" in name else second)[name] = tensor.numpy().astype(np.float64)
    with writer(old) as omni:
        omni.add_lora("w", "a", folders["a"])
        omni.update_weights("w", first)
        half = tokens(omni)
        omni.sleep("w", 2)
        omni.wake_up("w")
        assert tokens(omni) == half not in (plain(old), plain(new))
        omni.sleep("w", 2)
        omni.update_weights("w", second)
        omni.wake_up("w")
        assert tokens(omni) == plain(new)
        assert tokens(omni, "a") == expected(new, folders, {"a": 1}, PROMPTS[1])


def test_a_painter_takes_a_components_own_file_and_forgets_its_cached_prompts(tmp_path):
    stock = diffusion.Stock(PAINTER, diffusion.SMALL)
    with painter(prompt_cache_memory="1MB", **UNBATCHED) as omni:
        seen = [picture(omni)]
        shifted(stock.pipe.transformer, 0.3)
        stock.pipe.transformer.save_pretrained(tmp_path)
        (update,) = omni.update_weights("p", tmp_path / "diffusion_pytorch_model.safetensors")
        assert "transformer.proj_out.weight" in update.loaded
        seen.append(picture(omni))
        assert distance(seen[1], stock_picture(stock)) <= 1 < distance(*seen)
        encoder = shifted(stock.pipe.text_encoder_2, 1)
        omni.update_weights("p", encoder, component="text_encoder_2")
        made, wanted = picture(omni), stock_picture(stock)
        assert distance(made, wanted) <= 1 < distance(made, seen[1])
        tied = {"shared.weight": encoder["shared.weight"] + 1}
        with pytest.raises(InvalidRequest, match="tied to another weight"):
            omni.update_weights("p", encoder | tied)
        with pytest.raises(InvalidRequest, match="did you mean 'transformer'"):
            omni.update_weights("p", encoder, component="transformers")
        omni.sleep("p", 2)
        omni.wake_up("p")
        assert distance(picture(omni), wanted) <= 1


def text_pipeline(model, **options):
    stage = {"type": "text", "model": model, "device": "cpu", "inline": True}
    return Orchestrator({"stages": {"w": stage | {"defaults": GREEDY | {"raw": True}} | options}})


@pytest.mark.anyio
async def test_under_load_each_request_sees_one_version_and_says_which(models):
    wanted = [plain(model) for model in models]
    async with text_pipeline(models[0], replicas=2, max_batch_size=2) as omni:
        made, over = [], False

        async def keep_asking():
            while not over:
                least = omni.health()["w"][0].weight_version
                made.append((least, (await omni.generate(PROMPTS[1]))["w"]))

        users = [asyncio.create_task(keep_asking()) for _ in range(6)]
        for version in range(1, 5):
            updates = await omni.update_weights("w", models[version % 2])
            assert [(each.replica, each.version) for each in updates] == [
                (0, version),
                (1, version),
            ]
            await omni.generate(PROMPTS[1])
        over = True
        await asyncio.gather(*users)
    assert {answer.weight_version for _, answer in made} == {0, 1, 2, 3, 4}
    for least, answer in made:
        assert answer.weight_version >= least
        assert answer.token_ids == wanted[answer.weight_version % 2]


@pytest.mark.anyio
async def test_an_update_that_cannot_drain_in_time_changes_nothing_and_lets_requests_on(
    models, spool
):
    async with text_pipeline(models[0]) as omni:
        async with omni.stream(PROMPTS[1], params={"w": {"max_tokens": 30_000}}) as events:
            await anext(events)
            with pytest.raises(DeadlineExceeded, match=r"nothing was changed.*running requests"):
                await omni.update_weights("w", models[1], timeout=0.2)
            assert (await omni.generate(PROMPTS[1]))["w"].weight_version == 0
        assert spool() == []


def test_a_replica_that_fails_half_way_through_an_update_is_replaced(models, monkeypatch):
    load, calls = Weights.load, []

    def tearing(self, files, version):
        calls.append(version)
        if len(calls) in (1, 2, 3):
            load(self, dict(list(files.items())[:5]), version)
            raise OSError("the disk went away")
        load(self, files, version)

    monkeypatch.setattr(Weights, "load", tearing)
    with writer(models[0], replicas=2, restart_backoff=0) as omni:
        with pytest.raises(Exception, match="the disk went away"):  # on both
            omni.update_weights("w", models[1])
        eventually(lambda: states(omni, "w") == ["ready", "ready"])
        assert tokens(omni) == plain(models[0])
        assert len(omni.update_weights("w", models[1])) == 1  # on one
        eventually(lambda: states(omni, "w") == ["ready", "ready"])
        assert sorted(each.restarts for each in omni.health()["w"]) == [1, 2]
        results = answers(omni, *[ask(PROMPTS[1])] * 8)
        assert {(each.weight_version, *each.token_ids) for each in results} == {
            (1, *plain(models[1]))
        }


@pytest.mark.system
@pytest.mark.anyio
async def test_killed_and_added_replicas_come_with_the_current_weights_and_adapters(
    models, tmp_path
):
    old, new = models
    folders = {"a": save_adapter(old, tmp_path / "a", **KINDS["a"])}
    wanted = expected(new, folders, {"a": 1}, PROMPTS[1])
    save_file(Stock(new).model.state_dict(), file := tmp_path / "step.safetensors")
    async with text_pipeline(old, inline=False) as omni:
        await omni.add_lora("w", "a", folders["a"], pin=True)
        # The update waits for this stream, whose replica then dies: its text cannot go on.
        async with omni.stream(PROMPTS[1], params={"w": {"max_tokens": 30_000}}) as events:
            assert isinstance(await anext(events), TextDelta)
            update = asyncio.create_task(omni.update_weights("w", file))
            await soon(lambda: omni._pipeline.pools["w"].desired.holding)
            os.kill(pids(omni, "w")[0], signal.SIGKILL)
            await soon(lambda: omni.health()["w"][0].restarts == 1)
            await omni.abort("request-0")
        await update
        file.write_bytes(b"the trainer's next checkpoint")
        (folders["a"] / "adapter_model.safetensors").unlink()

        os.kill(pids(omni, "w")[0], signal.SIGKILL)
        await omni.scale("w", 2)
        await soon(lambda: states(omni, "w") == ["ready", "ready"], 120)
        asked = (omni.generate(PROMPTS[1], params={"w": {"lora": "a"}}) for _ in range(8))
        results = [result["w"] for result in await asyncio.gather(*asked)]
        assert {(each.weight_version, *each.token_ids) for each in results} == {(1, *wanted)}
        assert [own["a"].pinned for own in await omni.list_loras("w")] == [True, True]


@pytest.mark.anyio
async def test_streamed_text_never_goes_on_under_other_weights(models):
    async with text_pipeline(models[0], replicas=2) as omni:
        stage = omni._pipeline.pools["w"]
        async with omni.stream(PROMPTS[1], params={"w": {"max_tokens": 30_000}}) as events:
            await anext(events)
            update = asyncio.create_task(omni.update_weights("w", models[1]))
            await soon(lambda: stage.desired.holding)
            next(replica for replica in stage.replicas if replica.load).client.kill("was killed")
            with pytest.raises(StageDied, match="the model has changed since"):
                async for _ in events:
                    pass
        assert (await update)[0].version == 1


@pytest.mark.system
def test_a_real_models_state_dict_and_its_hub_checkpoint_both_load():
    from huggingface_hub import hf_hub_download

    stock = Stock(SMOL)
    before = plain(SMOL)
    state = shifted(stock.model, 0.2)  # its embeddings are tied
    after = stock.greedy(PROMPTS[1], GREEDY["max_tokens"], eos_token_id=None)
    with writer(SMOL, inline=False) as omni:
        omni.update_weights("w", state)
        assert tokens(omni) == after != before
        omni.sleep("w", 2)
        omni.wake_up("w")
        assert tokens(omni) == after
        omni.update_weights("w", hf_hub_download(SMOL, "model.safetensors"))  # in bfloat16
        assert tokens(omni) == before
