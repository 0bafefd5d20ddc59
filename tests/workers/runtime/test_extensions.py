"""Worker extensions, swapped pipelines, and stage types from other packages."""

import asyncio
import tempfile

import pytest
import torch

from omnistage import ConfigError, InvalidRequest, Orchestrator, StageError, SyncOrchestrator
from tests.support import PAINTER, ROOT, distance, one, together
from tests.support.diffusion import SMALL, ask
from tests.support.own_classes import MirrorPipeline
from tests.support.painter import PAINTING, painter, picture
from tests.support.text import PROMPTS, SMALL_VOCAB, Stock, save_tiny
from tests.support.text_lora import GREEDY, expected, tokens, writer

EXTENSIONS, OWN = ROOT / "tests/support/extensions.py", ROOT / "tests/support/own_classes.py"


def save_pair(folder, edit):
    """Save a tiny model, and a copy that `edit` has changed."""
    edits = {"old": None, "new": edit}
    return [save_tiny("Qwen3", folder / name, each, SMALL_VOCAB) for name, each in edits.items()]


def test_only_an_extensions_declared_methods_can_be_called():
    with SyncOrchestrator(
        one("echo", replicas=2, worker_extension=f"{EXTENSIONS}:Surgeon")
    ) as omni:
        assert omni.rpc("f", "describe") == [["f", index, "function", 1] for index in (0, 1)]
        for name in ("undeclared", "setup", "model", "__init__", "describe.__self__"):
            with pytest.raises(InvalidRequest, match="unknown method"):
                omni.rpc("f", name)
        with pytest.raises(StageError, match="ZeroDivisionError: on purpose"):
            omni.rpc("f", "fail")
        assert omni.generate("still")["f"].value == "still"


@pytest.mark.parametrize(
    ("name", "told"),
    [
        ("Clashing", "has a method 'start_profile' already"),
        ("Unrelated", "not a subclass of WorkerExtension"),
        ("Surgeons", "did you mean 'Surgeon'"),
    ],
)
def test_a_bad_extension_is_refused_at_the_start(name, told):
    config = one("echo", inline=True, worker_extension=f"{EXTENSIONS}:{name}")
    with pytest.raises(ConfigError, match=told):
        SyncOrchestrator(config).start()


@pytest.mark.anyio
async def test_an_extension_changes_a_model_only_between_requests_and_no_cache_hides_it(tmp_path):
    name = "model.layers.0.self_attn.v_proj.weight"
    old, new = save_pair(tmp_path, lambda own: own.get_parameter(name).data.neg_())
    stage = {"type": "text", "model": old, "device": "cpu", "inline": True}
    stage |= {"defaults": GREEDY | {"raw": True}, "worker_extension": f"{EXTENSIONS}:Surgeon"}
    async with Orchestrator({"stages": {"w": stage}}) as omni:
        params = {"w": {"max_tokens": 150}}
        undisturbed = await omni.generate(PROMPTS[1], params=params)
        async with omni.stream(PROMPTS[1], params=params) as events:
            await anext(events)
            await omni.rpc("w", "negate", name)
            *_, result = [event async for event in events]
        assert result["w"].token_ids == undisturbed["w"].token_ids
        after = (await omni.generate(PROMPTS[1]))["w"].token_ids
        assert after == expected(new, {}, {}, PROMPTS[1]) != result["w"].token_ids[:10]


def test_an_extensions_edits_outlast_deep_sleep_unless_an_update_is_newer(tmp_path, monkeypatch):
    first, second, third = (f"model.layers.0.self_attn.{x}_proj.weight" for x in "vqk")

    def negated(model):
        for name in (first, second):
            model.get_parameter(name).data.neg_()

    old, new = save_pair(tmp_path, negated)
    stock, wanted = Stock(old).model.state_dict(), expected(new, {}, {}, PROMPTS[1])
    with writer(old, worker_extension=f"{EXTENSIONS}:Surgeon") as omni:
        assert tokens(omni) != wanted
        omni.update_weights("w", {second: stock[second]})
        for name in (first, second, third):
            omni.rpc("w", "negate", name)
        edited = tokens(omni)
        with monkeypatch.context() as patch, pytest.raises(InvalidRequest, match="cannot be kept"):
            patch.setattr(tempfile, "TemporaryFile", lambda: open("/dev/full", "wb", 0))  # noqa: SIM115
            omni.sleep("w", level=2)
        assert tokens(omni) == edited != wanted
        for update in (True, False):
            omni.sleep("w", level=2)
            if update:
                omni.update_weights("w", {third: stock[third]})
            omni.sleep("w", level=2)
            omni.wake_up("w")
            assert tokens(omni) == wanted


@pytest.mark.anyio
async def test_a_pipeline_is_swapped_under_load_and_a_restarted_replica_has_it():
    stock = MirrorPipeline.from_pretrained(PAINTER)
    mirrored = stock("dawn sky", **SMALL, generator=torch.Generator().manual_seed(1)).images[0]
    stage = PAINTING | {"worker_extension": f"{EXTENSIONS}:Surgeon"}
    async with Orchestrator({"stages": {"p": stage}}) as omni:

        async def paint(**params):
            return (await omni.generate("dawn sky", seed=1, params={"p": params}))["p"].images[0]

        plain, slow = await paint(), await paint(num_inference_steps=40)
        running = asyncio.create_task(paint(num_inference_steps=40))
        await asyncio.sleep(0)
        (swap,) = await omni.swap_pipeline("p", f"{OWN}:MirrorPipeline")
        assert swap.mode == "merged" and distance(await running, slow) == 0
        for _ in range(2):
            assert distance(await paint(), mirrored) <= 1 < distance(plain, mirrored)
            assert (await omni.rpc("p", "describe"))[0][2] == "MirrorPipeline"
            await omni.restart("p")
        await omni.sleep("p", level=2)
        await omni.wake_up("p")
        await omni.swap_pipeline("p", "FluxPipeline")
        assert distance(await paint(), plain) == 0


def test_a_swapped_pipeline_brings_its_own_arguments_and_a_bad_one_changes_nothing():
    with painter() as omni:
        before = picture(omni)
        for name, options, told in [
            ("FluxPipelin", {}, "did you mean 'FluxPipeline'"),
            ("AutoencoderKL", {}, "not a DiffusionPipeline"),
            ("StableDiffusionPipeline", {}, "needs unet"),
            (f"{OWN}:BarePipeline", {}, "has no __call__"),
            (f"{OWN}:BrokenPipeline", {"warmup": "noon"}, "on purpose"),
            (f"{OWN}:ShoutingPipeline", {"warmup": "noon"}, "unknown argument 'prompt'"),
            ("./absent.py:Own", {}, "there is no file"),
        ]:
            with pytest.raises(InvalidRequest, match=told):
                omni.swap_pipeline("p", name, **options)
        assert distance(picture(omni), before) == 0 and omni.health()["p"][0].mode == "merged"

        omni.swap_pipeline("p", f"{OWN}:ShoutingPipeline", warmup={"word": "noon"})
        with pytest.raises(InvalidRequest, match="unknown argument 'prompt'"):
            picture(omni)
        results = together(omni, [ask({"word": "dawn"}, seed) for seed in (1, 2)])
        assert [result.stats["p"].largest_batch for result in results] == [2, 2]


@pytest.fixture
def installed(tmp_path, monkeypatch):
    (info := tmp_path / "own_stages-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: own-stages\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(
        "[omnistage.stage_types]\n"
        "sum = tests.support.extensions:SumOptions\n"
        "renamed = tests.support.extensions:SumOptions\n"
        "unrelated = tests.support.extensions:Unrelated\n"
        "broken = no_such_module:Options\n"
    )
    monkeypatch.syspath_prepend(tmp_path)


def test_a_stage_type_from_an_entry_point_runs_in_its_own_process_and_batches(installed):
    with SyncOrchestrator({"stages": {"s": {"type": "sum", "start": 100}}}) as omni:
        results = together(omni, [{"numbers": list(range(n))} for n in (50, 60)])
        assert [result["s"].total for result in results] == [1325, 1870]
        assert results[0].stats["s"].largest_batch == 2 and omni.rpc("s", "start") == [100]


@pytest.mark.parametrize(
    ("stage", "told"),
    [
        ({"type": "summ"}, "did you mean 'sum'"),
        ({"type": "sum", "stat": 1}, "did you mean 'start'"),
        ({"type": "renamed"}, "must be declared with tag='renamed'"),
        ({"type": "unrelated"}, "not a subclass of StageOptions"),
        ({"type": "broken"}, "failed to load: ModuleNotFoundError"),
    ],
)
def test_a_registered_type_is_checked_like_ours(installed, stage, told):
    with pytest.raises(ConfigError, match=told):
        Orchestrator({"stages": {"s": stage}})


def test_a_stage_type_may_be_a_file_beside_its_config_with_its_engine_in_another(tmp_path):
    (tmp_path / "kinds").mkdir()
    (tmp_path / "kinds/scaled.py").write_text("""
from typing import ClassVar
from omnistage import FunctionOutput
from omnistage.plugin import StageOptions

class Scaled(StageOptions, frozen=True, kw_only=True):
    output_type: ClassVar = FunctionOutput
    engine: ClassVar = "./scaling.py:Scaling"
    factor: int = 1

    def output(self, fields):  # an array here, although a later stage reads it
        return FunctionOutput(fields["value"].tolist())
""")
    (tmp_path / "kinds/scaling.py").write_text("""
import numpy as np
from omnistage.plugin import Engine, Limits, Ready, Signature

class Scaling(Engine):
    def __init__(self, options, threads):
        self.factor, self.limits = options.factor, Limits(1)
        self.ready = Ready(Signature(frozenset({"x"})), "calls")

    def step(self, jobs):
        jobs[0].output = {"value": np.array(jobs[0].inputs["x"]) * self.factor}

    open = close = lambda self, job: None
""")
    (tmp_path / "p.yaml").write_text("""
stages:
  a: {type: "./kinds/scaled.py:Scaled", factor: 2}
  b: {type: "./kinds/scaled.py:Scaled", factor: 5, inputs: {x: a.value}}
""")
    with SyncOrchestrator(tmp_path / "p.yaml") as omni:
        assert omni.generate({"x": [1, 2]})["b"].value == [10, 20]
    with pytest.raises(ConfigError, match=r"stages\.a\.type: there is no file"):
        SyncOrchestrator({"stages": {"a": {"type": "./absent.py:Scaled"}}})
