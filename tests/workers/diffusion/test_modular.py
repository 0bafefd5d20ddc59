"""A `ModularPipeline` is served as any other: loading, guiders, streams, LoRA and HTTP."""

import json
import shutil

import diffusers
import pytest
import torch
from msgspec.structs import replace

from omnistage import InvalidRequest, Preview, Progress
from tests.families import FAMILIES, TOLERANCE, gap, masked_image
from tests.support import together
from tests.support.diffusion import saved_family, serve
from tests.support.diffusion_loading import as_cached, refusal, served
from tests.support.lora_files import ATTENTION, own_shapes, pairs, write
from tests.support.server import embedded, picture, png

pytestmark = pytest.mark.usefixtures("no_coder_trial")
SDXL, FLUX = FAMILIES["modular-sdxl"], FAMILIES["modular-flux"]
SKIPPED = {"indices": [0], "fqn": "mid_block.attentions.0.transformer_blocks"}
SKIPPED |= {"skip_attention": False, "skip_attention_scores": True, "skip_ff": False}


@pytest.fixture(scope="module")
def sdxl(no_coder_trial):
    with serve(saved_family("modular-sdxl"), rows_per_step=8, inline=True) as omni:
        yield omni


def test_each_request_has_its_own_guider_and_those_with_hooks_merge_too(sdxl):
    perturbed = {"class": "PerturbedAttentionGuidance", "perturbed_guidance_config": SKIPPED}
    perturbed |= {"perturbed_guidance_start": 0.0, "perturbed_guidance_stop": 1.0}
    guiders = [
        perturbed,
        perturbed | {"perturbed_guidance_scale": 5.0},
        {"class": "AdaptiveProjectedGuidance", "adaptive_projected_guidance_momentum": -0.5},
        {"guidance_rescale": 0.7},
    ]
    request = SDXL.request(1)
    rows = []
    unet = type(SDXL.build().unet)

    def noting(module, _, output):
        block = isinstance(module, unet) and module.mid_block.attentions[0].transformer_blocks[0]
        if block and getattr(block.attn1, "_diffusers_hook", None):
            rows.extend([len(output[0])] * len(block.attn1._diffusers_hook.hooks))

    with torch.nn.modules.module.register_module_forward_hook(noting):
        results = together(sdxl, [SDXL.request(1, guider=each) for each in guiders])
    assert 2 in rows  # the two perturbed requests shared a perturbed forward
    assert min(result.stats["p"].largest_batch for result in results) >= 2
    plain = SDXL.stock(SDXL.build(), request)
    for settings, result in zip(guiders, results, strict=True):
        pipe, settings = SDXL.build(), json.loads(json.dumps(settings))
        pipe.guider = getattr(diffusers, settings.pop("class", "ClassifierFreeGuidance"))(
            **settings
        )
        assert gap(result["p"].images[0], SDXL.stock(pipe, request)) <= TOLERANCE
        assert gap(result["p"].images[0], plain) > 2 * TOLERANCE and not result.warnings


def test_a_requests_inputs_pick_the_workflow(sdxl):
    request = SDXL.request(1, strength=0.8)
    requests = [replace(request, inputs=request.inputs | masked_image(1)), SDXL.request(3)]
    for each, result in zip(requests, together(sdxl, requests), strict=True):
        assert gap(result["p"].images[0], SDXL.stock(SDXL.build(), each)) <= TOLERANCE


def test_a_stream_has_progress_and_previews(sdxl):
    request = SDXL.request(3, preview_every=2)
    with sdxl.stream(request.inputs, seed=request.seed, params=request.params) as events:
        *others, result = events
    steps = [(each.step, each.total) for each in others if isinstance(each, Progress)]
    assert steps == [(step, 4) for step in range(1, 5)]
    assert [each.step for each in others if isinstance(each, Preview)] == [2]
    assert gap(result["p"].images[0], SDXL.stock(SDXL.build(), SDXL.request(3))) <= TOLERANCE


def test_an_adapter_paints_as_in_stock(sdxl, tmp_path):
    pipe = SDXL.build()
    file = write(tmp_path / "a.safetensors", pairs(own_shapes(pipe, unet=ATTENTION), seed=0))
    sdxl.add_lora("p", "a", file)
    adapted, plain = together(sdxl, [SDXL.request(1, lora="a"), SDXL.request(1)])
    sdxl.remove_lora("p", "a")
    assert gap(plain["p"].images[0], SDXL.stock(pipe, SDXL.request(1))) <= TOLERANCE
    pipe.load_lora_weights(tmp_path, weight_name=file.name)
    assert gap(adapted["p"].images[0], SDXL.stock(pipe, SDXL.request(1))) <= TOLERANCE
    assert gap(adapted["p"].images[0], plain["p"].images[0]) > 8
    assert adapted.stats["p"].largest_batch == 2


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"num_steps": 3}, "num_steps"),
        ({"guider": {"class": "SkipLayersGuidance"}}, "did you mean 'SkipLayerGuidance'"),
        ({"guider": {"class": "os:system"}}, "guider.class: unknown class"),
        ({"guider": {"scale": 2}}, "guider.scale: unknown key"),
        ({"guider": {"class": "SkipLayerGuidance"}}, "guider: .*skip_layer"),
        ({"guidance_scale": "high"}, "expected a number"),
    ],
)
def test_a_bad_parameter_is_named(sdxl, params, message):
    with pytest.raises(InvalidRequest, match=message):
        sdxl.generate("sea", params={"p": {"num_inference_steps": 2} | params})


def test_the_image_routes_serve_it():
    stage = {"type": "diffusion", "model": saved_family("modular-flux"), "device": "cpu"}
    stage |= {"defaults": FLUX.defaults, "max_batch_size": 1}
    request, pipe = FLUX.request(1), FLUX.build()
    fields = request.params["p"] | {"seed": request.seed}
    image = masked_image(1)["image"]
    with embedded({"stages": {"p": stage}}) as server:
        made = server.openai.images.generate(prompt=request.inputs["prompt"], extra_body=fields)
        edited = server.openai.images.edit(
            prompt=request.inputs["prompt"], image=png(image), extra_body=fields
        )
    assert gap(picture(made.data[0].b64_json), FLUX.stock(pipe, request)) <= TOLERANCE
    edit = replace(request, inputs=request.inputs | {"image": image})
    assert gap(picture(edited.data[0].b64_json), FLUX.stock(pipe, edit)) <= TOLERANCE


ASK = FLUX.defaults | {"prompt": "sea", "num_inference_steps": 2}


def painted(model, **options):
    return served(model, ASK, **options)[0].images[0]


@pytest.fixture(scope="module")
def expected():
    return FLUX.build()(**ASK, generator=torch.Generator().manual_seed(1), output="images")[0]


def test_a_hub_id_loads_with_components_from_another_repository(tmp_path, expected):
    saved = saved_family("modular-flux")
    with open(f"{saved}/modular_model_index.json") as file:
        index = file.read().replace(saved, "ours/weights")
    (folder := tmp_path / "index").mkdir()
    (folder / "modular_model_index.json").write_text(index)
    as_cached(saved, tmp_path / "cache", "ours/weights", "a" * 40)
    where = as_cached(folder, tmp_path / "cache", "ours/modular", "b" * 40)
    assert gap(painted("ours/modular", load_kwargs=where), expected) == 0


def test_an_ordinary_checkpoint_loads_as_a_modular_pipeline_on_request(expected):
    assert gap(painted(saved_family("flux"), pipeline_class="ModularPipeline"), expected) == 0


def test_loading_options_apply_to_it(expected):
    saved = saved_family("modular-flux")
    vae = {"vae": {"model": saved_family("sd3")}}
    for options in (
        {"components": vae},
        {"load_format": "dummy"},
        {"quantization": {"transformer": "int8"}},
    ):
        assert gap(painted(saved, **options), expected) > 0


def test_a_component_that_cannot_load_stops_the_stage(tmp_path):
    folder = shutil.copytree(saved_family("modular-flux"), tmp_path / "model")
    index = folder / "modular_model_index.json"
    index.write_text(index.read_text().replace(saved_family("modular-flux"), str(folder)))
    shutil.rmtree(folder / "vae")
    assert "there is no 'vae'" in refusal(folder)
    assert "did you mean 'vae'" in refusal(folder, components={"vea": {}})
