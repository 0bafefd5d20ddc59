"""A diffusion request's result depends on nothing that another request, or an earlier run, did."""

import threading
from dataclasses import dataclass

import pytest
import torch
from diffusers import ClassifierFreeGuidance, DDPMPipeline, DiffusionPipeline
from diffusers.hooks import HookRegistry, ModelHook

from omnistage import InvalidRequest, WorkerExtension, rpc_method
from omnistage.workers.diffusion.arguments import as_annotated
from omnistage.workers.diffusion.pipeline import Pipeline
from omnistage.workers.diffusion.run import intercept
from omnistage.workers.diffusion.warmup.trial import choose_mode, shortened, solo
from omnistage.workers.model.copies import private_copies
from tests.families import gap, parts
from tests.support.diffusion import saved_family, serve


class Outer(DiffusionPipeline):
    """Holds another pipeline, a guider and a lock, and changes an argument in place."""

    def __init__(self, unet, scheduler):
        super().__init__()
        self.register_modules(unet=unet, scheduler=scheduler)
        self.inner = DDPMPipeline(unet, scheduler)
        self.extras = {"guiders": [ClassifierFreeGuidance()], "lock": threading.Lock()}

    def __call__(self, offset=None, num_inference_steps=3, generator=None):
        for _ in self.progress_bar(range(1)):
            made = self.inner(1, generator, num_inference_steps, output_type="np")
        if offset is not None:
            made.images += offset.add_(0.1).numpy()
        return made


@pytest.fixture
def outer():
    torch.manual_seed(0)
    return Outer(**parts.ddpm())


def test_a_copy_shares_models_and_what_cannot_be_copied_and_nothing_else(outer):
    copy, *inside = private_copies(outer)
    (inner,) = (each for each in inside if isinstance(each, DiffusionPipeline))
    assert inner is copy.inner is not outer.inner
    assert inner.scheduler is copy.scheduler is not outer.scheduler
    assert copy.extras["guiders"][0] is not outer.extras["guiders"][0]
    assert inner.unet is outer.unet and copy.extras["lock"] is outer.extras["lock"]


@torch.no_grad()
def test_a_pipeline_inside_another_merges_and_arguments_are_each_runs_own(outer):
    pipeline = Pipeline(outer, torch.device("cpu"))
    intercept(pipeline)
    example = {"offset": torch.zeros(1)}
    assert choose_mode(pipeline, *shortened(pipeline, example)).mode == "merged"
    expected = outer(torch.zeros(1), generator=torch.Generator().manual_seed(0))
    assert gap(solo(pipeline, example).result.images[0], expected.images[0]) == 0


@dataclass
class Condition:
    frames: list
    index: int = 0


def test_a_dataclass_argument_is_rebuilt_from_its_fields():
    annotation = Condition | list[Condition] | None
    assert as_annotated("c", [{"frames": [1]}], annotation) == [Condition([1])]
    assert as_annotated("c", {"frames": [], "index": 2}, annotation) == Condition([], 2)
    with pytest.raises(InvalidRequest, match=r"c: .*'frame'"):
        as_annotated("c", {"frame": []}, annotation)


class Remembering(ModelHook):
    _is_stateful = True

    def reset_state(self, module):
        return module


class Hooking(WorkerExtension):
    @rpc_method
    def hook(self):
        registry = HookRegistry.check_if_exists_or_initialize(self.model.unet)
        registry.register_hook(Remembering(), "remembering")


def test_requests_stop_overlapping_once_an_extension_adds_a_stateful_hook():
    extension = f"{__name__}:Hooking"
    with serve(
        saved_family("ddpm"), inline=True, rows_per_step=4, worker_extension=extension
    ) as omni:
        assert omni.health()["p"][0].mode == "merged"
        omni.rpc("p", "hook")
        assert omni.health()["p"][0].mode == "exclusive"
        assert omni.generate({}, params={"p": {"num_inference_steps": 2}})["p"].images[0].size == (
            8,
            8,
        )
