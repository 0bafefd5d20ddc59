"""A diffusion stage applies an argument or refuses it, and never returns a broken picture."""

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file

from omnistage import ConfigError, InvalidRequest, StageError
from omnistage.orchestrator.config.schema import load_config
from omnistage.workers.diffusion.load.pipeline import load_pipe
from omnistage.workers.diffusion.pipeline import Pipeline
from omnistage.workers.diffusion.run import intercept
from omnistage.workers.diffusion.warmup.trial import solo
from omnistage.workers.runtime.finite import NonFiniteOutput
from tests.families import FAMILIES, TOLERANCE, gap, picture
from tests.support import PAINTER
from tests.support.diffusion import SMALL, saved_family, serve

BRIEF = SMALL | {"num_inference_steps": 2}
EDITOR = FAMILIES["sd-img2img"]


def paint(omni, inputs="sea", **params):
    return omni.generate(inputs, seed=1, params={"p": params})


@pytest.fixture(scope="module")
def painter():
    options = {"inline": True, "max_batch_size": 1, "prompt_cache_memory": "1MB"}
    with serve(PAINTER, defaults=BRIEF, **options) as omni:
        yield omni


@pytest.fixture(scope="module")
def editor():
    folder = saved_family("sd-img2img")
    with serve(folder, defaults={"num_inference_steps": 3}, inline=True, max_batch_size=1) as omni:
        yield omni


def edit(omni, image, **params):
    return paint(omni, {"prompt": "sea", "image": image}, **params)


@pytest.mark.parametrize(
    ("name", "value"), [("guidance_scale", 12), ("negative_prompt", "sea"), ("true_cfg_scale", 3)]
)
def test_guidance_that_changes_nothing_is_refused(painter, name, value):
    with pytest.raises(InvalidRequest, match=f"{name}: has no effect"):
        paint(painter, **{name: value})


def test_guidance_that_works_or_is_turned_off_is_accepted(painter, editor):
    assert paint(painter, guidance_scale=0, negative_prompt="").warnings == []
    assert paint(painter, negative_prompt="sea", true_cfg_scale=3).warnings == []
    assert edit(editor, picture(0), negative_prompt="sky", guidance_scale=3).warnings == []
    with pytest.raises(InvalidRequest, match="negative_prompt: has no effect"):
        edit(editor, picture(0), negative_prompt="sky", guidance_scale=1)


def test_guidance_from_the_config_that_changes_nothing_is_reported():
    defaults = BRIEF | {"guidance_scale": 3.5}
    with serve(PAINTER, defaults=defaults, inline=True, max_batch_size=1) as omni:
        (warning,) = paint(omni).warnings
    assert "guidance_scale: has no effect" in warning


def test_a_warning_does_not_quote_the_text_that_was_cut(painter):
    warnings = paint(painter, "sea " * 20 + "desert").warnings
    assert warnings and all("truncated" in each and "desert" not in each for each in warnings)


def test_cached_prompts_are_shared_only_under_one_salt(painter):
    def hits(salt):
        counts = painter.generate("dawn over sea", cache_salt=salt).stats["p"].counts
        return counts["prompt_cache_hits"]

    assert [hits("a"), hits("b"), hits(None), hits("a")] == [0, 0, 0, 2]


def test_a_size_scales_the_input_where_the_pipeline_takes_no_size(editor):
    made = edit(editor, picture(0), width=32, height=24)["p"].images[0]
    scaled = picture(0).resize((32, 24), Image.Resampling.LANCZOS)
    generator = torch.Generator().manual_seed(1)
    expected = EDITOR.build()("sea", scaled, num_inference_steps=3, generator=generator)
    assert gap(made, expected.images[0]) <= TOLERANCE
    assert edit(editor, picture(0), width=32)["p"].images[0].size == (32, 32)


def test_a_picture_that_changes_size_is_reported(editor):
    (warning,) = edit(editor, picture(0).resize((17, 16))).warnings
    assert "17x16 gave one of 16x16" in warning


def test_transparent_and_16_bit_pictures_are_read_as_they_look(editor):
    grey = picture(0).convert("L")
    deep = Image.fromarray(np.asarray(grey, np.uint16) * 257)
    pairs = [(deep, grey), (Image.new("RGBA", (16, 16)), Image.new("RGB", (16, 16), "white"))]
    for odd, plain in pairs:
        assert gap(*(edit(editor, each)["p"].images[0] for each in (odd, plain))) == 0


def test_a_strength_that_leaves_no_step_is_refused(editor):
    with pytest.raises(InvalidRequest, match=r"strength: 0\.2 of 3 steps"):
        edit(editor, picture(0), strength=0.2)


def test_a_file_of_unknown_weights_is_not_taken_for_stable_diffusion(tmp_path):
    save_file({"head.weight": torch.zeros(2, 2)}, file := tmp_path / "other.safetensors")
    with pytest.raises(ConfigError, match="does not recognise"), serve(file, inline=True):
        pass


@pytest.mark.parametrize("output_type", ["pil", "np", "latent"])
def test_an_overflow_is_an_error_that_names_the_remedy(painter, output_type):
    with pytest.raises(StageError, match=r"NaN or infinity.*bfloat16"):
        paint(painter, negative_prompt="sky", true_cfg_scale=1e39, output_type=output_type)


@pytest.mark.parametrize(("family", "part"), [("sd", "vae.decoder"), ("ddpm", "unet")])
@torch.no_grad()
def test_an_infinity_is_not_clamped_to_white(family, part):
    pipe = FAMILIES[family].build()
    component, _, inner = part.partition(".")
    getattr(pipe, component).get_submodule(inner).conv_out.bias[0] = torch.inf
    pipeline = Pipeline(pipe, torch.device("cpu"))
    intercept(pipeline)
    with pytest.raises(NonFiniteOutput):
        solo(pipeline, FAMILIES[family].text(0) | {"num_inference_steps": 1})


@torch.no_grad()
def test_a_nan_from_the_scheduler_is_not_cast_to_black():
    pipe = FAMILIES["ddim"].build()
    pipeline = Pipeline(pipe, torch.device("cpu"))
    intercept(pipeline)
    pipe.scheduler.final_alpha_cumprod = torch.tensor(torch.nan)
    with pytest.raises(NonFiniteOutput, match="the picture"):
        solo(pipeline, {"num_inference_steps": 1})


def test_a_component_has_its_own_dtype():
    def loaded(**components):
        stage = {"type": "diffusion", "model": str(PAINTER), "components": components}
        options = load_config({"stages": {"p": stage}}).stages["p"]
        return load_pipe(options, torch.bfloat16, torch.device("cpu"), {})

    pipe = loaded(vae={"dtype": "float32"})
    assert (pipe.vae.dtype, pipe.transformer.dtype) == (torch.float32, torch.bfloat16)
    with pytest.raises(ConfigError, match=r"scheduler\.dtype: .* has no weights"):
        loaded(scheduler={"dtype": "float32"})
