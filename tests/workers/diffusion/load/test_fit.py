"""A model that does not fit says which options would make it fit."""

import pytest
import torch
from diffusers import DiffusionPipeline, FluxPipeline

from benchmarks.real_sizes import MODELS, save_configs
from omnistage.stages.types.diffusion import DiffusionOptions
from omnistage.workers.diffusion.load import dummy
from omnistage.workers.diffusion.load.components import Checkpoint
from omnistage.workers.diffusion.load.fit import advice
from tests.support.diffusion_loading import refusal


@pytest.fixture(scope="module")
def flux(tmp_path_factory):
    """FLUX.1-dev's models at their real sizes, on the meta device."""
    save_configs("flux", folder := tmp_path_factory.mktemp("flux"))
    checkpoint, options = (
        Checkpoint(str(folder), folder, {}, {}),
        DiffusionOptions(model=str(folder)),
    )
    specs = checkpoint.components(FluxPipeline, options)
    return {name: dummy.empty_model(s, torch.bfloat16) for name, s in specs.items() if s.is_model}


@pytest.mark.parametrize(
    ("gibibytes", "said", "unsaid"),
    [
        (
            30,
            ["`offload: model` (22.2 GiB)", "`quantization: {transformer: int8}` (20.", "hsdp: 2"],
            "combine",
        ),
        (12, ["`offload: layerwise` (8.9 GiB)"], "`offload: model`"),
        (8, ["No one option is enough", "`offload: layerwise` needs 8.9 GiB"], "hsdp"),
    ],
)
def test_the_advice_has_only_the_options_that_fit(flux, gibibytes, said, unsaid):
    text = advice(flux, torch.device("cuda", 0), gibibytes * 2**30)
    assert "take 31.4 GiB (transformer 22.2 GiB, text_encoder_2 8.9 GiB" in text
    assert all(each in text for each in said) and unsaid not in text, text


@pytest.mark.parametrize(
    ("owner", "name", "options"),
    [(DiffusionPipeline, "to", {}), (dummy, "_fill", {"load_format": "dummy"})],
)
def test_running_out_of_memory_while_loading_gives_the_advice(monkeypatch, owner, name, options):
    def failing(*_, **__):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(owner, name, failing)
    assert "Its weights take 10." in refusal(**options)


@pytest.mark.system
@pytest.mark.parametrize("name", MODELS)
def test_the_benchmarks_models_have_their_published_sizes(name, tmp_path):
    save_configs(name, tmp_path)  # It raises for any other size.
    assert (tmp_path / "model_index.json").exists()
