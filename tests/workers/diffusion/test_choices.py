"""What image users choose for each request: IP-Adapter, embeddings, ControlNets and schedulers."""

import diffusers
import pytest
import torch
from msgspec.structs import replace
from safetensors.torch import save_file

from omnistage import InvalidRequest
from tests.families import FAMILIES, TOLERANCE, gap, parts, picture
from tests.support import together
from tests.support.diffusion import saved_family, serve
from tests.support.diffusion_loading import refusal

pytestmark = pytest.mark.usefixtures("no_coder_trial")
SD = FAMILIES["sd"]
SOURCE = "pretrained_model_name_or_path_or_dict"


def stage(name, **options):
    fixed = {"defaults": FAMILIES[name].defaults, "rows_per_step": 16, "inline": True}
    return serve(saved_family(name), **fixed | options)


def shared_a_step(results):
    return [result.stats["p"].largest_batch for result in results] == [len(results)] * len(results)


def save_ip_adapter(name, folder, file, seed):
    """Write an adapter in its published format, with an image encoder beside it."""
    torch.manual_seed(seed)
    pipe, width = FAMILIES[name].build(), parts.WIDTH
    tensors = {
        "image_proj.proj.weight": torch.randn(4 * width, width),
        "image_proj.proj.bias": torch.randn(4 * width),
        "image_proj.norm.weight": torch.ones(width),
        "image_proj.norm.bias": torch.zeros(width),
    }
    if name == "flux":
        sizes = dict.fromkeys(range(len(pipe.transformer.transformer_blocks)), width)
    else:
        names = [each for each in pipe.unet.attn_processors if "attn2" in each]
        layers = (pipe.unet.get_submodule(each.removesuffix(".processor")) for each in names)
        sizes = {2 * i + 1: layer.inner_dim for i, layer in enumerate(layers)}
    for index, size in sizes.items():
        for part in ("to_k_ip", "to_v_ip"):
            tensors[f"ip_adapter.{index}.{part}.weight"] = torch.randn(size, width) / 3
            if name == "flux":
                tensors[f"ip_adapter.{index}.{part}.bias"] = torch.randn(size)
    if name == "flux":
        names = {"image_proj.": "ip_adapter_proj_model.", "ip_adapter.": "double_blocks."}
        names |= {f".to_{x}_ip": f".processor.ip_adapter_double_stream_{x}_proj" for x in "kv"}
        for old, new in names.items():
            tensors = {key.replace(old, new): value for key, value in tensors.items()}
    save_file(tensors, folder / file)
    parts.image_encoder().save_pretrained(folder / "image_encoder")
    given = {SOURCE: str(folder), "weight_name": file, "subfolder": ""}
    encoder = {"image_encoder_pretrained_model_name_or_path": str(folder / "image_encoder")}
    return given | encoder if name == "flux" else given


@pytest.mark.parametrize(
    ("name", "files", "scales"),
    [
        ("sd", 1, [None, 0.4, {"up": 0.8}]),
        ("sd", 2, [[1.0, 0.3], [0.0, 0.7], None]),
        pytest.param("sd-pag", 1, [0.5, 1.0, 0.2], marks=pytest.mark.system),
        pytest.param("flux", 1, [None, 0.4, [0.2, 0.9]], marks=pytest.mark.system),
    ],
)
def test_ip_adapter_requests_merge_whatever_their_image_and_scale(name, files, scales, tmp_path):
    family = FAMILIES[name]
    adapters = [save_ip_adapter(name, tmp_path, f"{i}.safetensors", i) for i in range(files)]
    plain = family.request(1, num_inference_steps=6)
    images = [[picture(i + j) for j in range(files)] for i in range(len(scales))]
    imaged = [replace(plain, inputs=plain.inputs | {"ip_adapter_image": each}) for each in images]
    requests = [
        replace(request, params={"p": request.params["p"] | {"ip_adapter_scale": scale}})
        for request, scale in zip(imaged, scales, strict=True)
    ]
    with stage(name, ip_adapter=adapters if files > 1 else adapters[0]) as omni:
        results = together(omni, [*requests, plain])
        assert "only" not in omni.health()["p"][0].reason
        for params, inputs, message in [
            ({"ip_adapter_scale": 0.5}, plain.inputs, "has no effect without `ip_adapter_image`"),
            ({"ip_adapter_scale": [1.0] * 5}, imaged[0].inputs, "ip_adapter_scale: "),
            ({"ip_adapter_scale": ["high"]}, imaged[0].inputs, "expected finite numbers"),
        ]:
            with pytest.raises(InvalidRequest, match=message):
                omni.generate(inputs, params={"p": params})
    assert shared_a_step(results)
    pipe = family.build()
    unadapted = family.stock(pipe, plain)
    assert gap(results[-1]["p"].images[0], unadapted) <= TOLERANCE
    given = adapters[0] | {"weight_name": [each["weight_name"] for each in adapters]}
    pipe.load_ip_adapter(**given, image_encoder_dtype=torch.float32)
    for request, scale, result in zip(imaged, scales, results, strict=False):
        pipe.set_ip_adapter_scale([1.0] * files if scale is None and files > 1 else scale or 1.0)
        assert gap(result["p"].images[0], family.stock(pipe, request)) <= TOLERANCE
        assert gap(result["p"].images[0], unadapted) > 4


@pytest.mark.parametrize("name", ["sd", "sdxl"])
def test_an_embedding_gives_its_token_a_meaning(name, tmp_path):
    family, vectors = FAMILIES[name], torch.randn(2, 2, parts.WIDTH)
    keys = ["<cat>"] if name == "sd" else ["clip_l", "clip_g"]
    save_file({key: vectors[i].clone() for i, key in enumerate(keys)}, tmp_path / "cat.safetensors")
    entry = {"pretrained_model_name_or_path": str(tmp_path / "cat.safetensors"), "token": "<cat>"}
    request = replace(family.request(0), inputs={"prompt": "dawn <cat>"})
    with stage(name, textual_inversion=[entry], max_batch_size=1, rows_per_step=None) as omni:
        (result,) = together(omni, [request])
    pipe = family.build()
    assert gap(result["p"].images[0], family.stock(pipe, request)) > 8
    pipe.load_textual_inversion(vectors[0], "<cat>")
    if name == "sdxl":
        pipe.load_textual_inversion(vectors[1], "<cat>", pipe.tokenizer_2, pipe.text_encoder_2)
    assert gap(result["p"].images[0], family.stock(pipe, request)) <= TOLERANCE


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("sd", {"ip_adapter": {"weight_name": "x"}}, f"ip_adapter.{SOURCE}: is needed"),
        ("sd", {"ip_adapter": {SOURCE: "./absent"}}, "is not a hub id"),
        ("sd", {"ip_adapter": {SOURCE: "/", "weights": "x"}}, "did you mean 'weight_name'"),
        ("sd", {"ip_adapter": {SOURCE: "/", "weight_name": "x.bin"}}, "ip_adapter: OSError"),
        ("ddpm", {"ip_adapter": {SOURCE: "/"}}, "no such loader for DDPMPipeline"),
        ("sd", {"components": {"controlnet": []}}, "components"),
    ],
)
def test_a_bad_option_is_named(name, options, message, tmp_path):
    if options.get("ip_adapter", {}).get(SOURCE) == "/":
        options = {"ip_adapter": options["ip_adapter"] | {SOURCE: str(tmp_path)}}
    assert message in refusal(saved_family(name), **options)


def test_several_controlnets_load_from_a_list_and_each_request_has_its_own_scales(tmp_path):
    family = FAMILIES["sd-controlnets"]
    pipe = family.build()
    for index, net in enumerate(pipe.controlnet.nets):
        net.save_pretrained(tmp_path / str(index))
    nets = {"controlnet": [{"model": str(tmp_path / name)} for name in "01"]}
    scales = [[1.0, 0.5], [0.5, 1.0], [0.2, 0.2]]
    requests = [
        family.request(i, controlnet_conditioning_scale=scale, num_inference_steps=6)
        for i, scale in zip((0, 1, 3), scales, strict=True)
    ]
    rows = []

    def noting(module, _, output):
        if isinstance(module, diffusers.ControlNetModel):
            rows.append(len(output[1]))

    with (
        stage("sd-controlnets", components=nets) as omni,
        torch.nn.modules.module.register_module_forward_hook(noting),
    ):
        results = together(omni, requests)
        assert "only" not in omni.health()["p"][0].reason
    assert rows.count(6) > 4  # more than the check's: the ControlNets' forwards merged too
    assert shared_a_step(results)
    for request, result in zip(requests, results, strict=True):
        assert gap(result["p"].images[0], family.stock(pipe, request)) <= TOLERANCE


@pytest.fixture(scope="module")
def sd(no_coder_trial):
    with stage("sd") as omni:
        yield omni


def test_requests_with_different_schedulers_share_steps(sd):
    choices = [
        {"scheduler": "EulerDiscreteScheduler"},  # its timesteps are floats, and PNDM's integers
        {"scheduler": "DPMSolverMultistepScheduler", "scheduler_config": {"solver_order": 3}},
        {"scheduler": "EulerAncestralDiscreteScheduler"},
        {"scheduler_config": {"timestep_spacing": "trailing"}},
        {},
    ]
    results = together(sd, [SD.request(1, **choice) for choice in choices])
    assert shared_a_step(results)
    for choice, result in zip(choices, results, strict=True):
        pipe = diffusers.DiffusionPipeline.from_pretrained(saved_family("sd"))
        kind = getattr(diffusers, choice.get("scheduler", "PNDMScheduler"))
        pipe.scheduler = kind.from_config(
            pipe.scheduler.config, **choice.get("scheduler_config", {})
        )
        assert gap(result["p"].images[0], SD.stock(pipe, SD.request(1))) <= TOLERANCE
        assert (gap(result["p"].images[0], results[-1]["p"].images[0]) > 2) == bool(choice)


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"scheduler": "EulerDiscreteSchedular"}, "did you mean 'EulerDiscreteScheduler'"),
        ({"scheduler": "./mine.py:Mine"}, "scheduler: unknown class"),
        ({"scheduler": "FlowMatchEulerDiscreteScheduler"}, "this is a diffusion model"),
        ({"scheduler_config": {"karras": True}}, "scheduler_config.karras: unknown key"),
        ({"scheduler_config": {"num_train_timesteps": 10**12}}, "only the stage's config"),
        ({"scheduler_config": {"beta_schedule": "x"}}, "scheduler_config: x is not implemented"),
        ({"guider": {}}, "guider"),
        ({"ip_adapter_image": picture(0)}, "this stage has no `ip_adapter`"),
    ],
)
def test_a_bad_choice_is_named(sd, params, message):
    with pytest.raises(InvalidRequest, match=message):
        sd.generate({"prompt": "sea"} | params)


def test_pag_requests_merge_with_those_that_swap_the_same_processors():
    family = FAMILIES["sd-pag"]
    changes = [
        {},
        {"pag_scale": 0.0},
        {"guidance_scale": 1.0},
        {"pag_scale": 5.0},
        {"pag_scale": 0.0},
    ]
    requests = [family.request(0, num_inference_steps=8, **each) for each in changes]
    with stage("sd-pag") as omni:
        results = together(omni, requests)
    assert [result.stats["p"].largest_batch for result in results] == [2, 2, 1, 2, 2]
    for request, result in zip(requests, results, strict=True):
        assert gap(result["p"].images[0], family.stock(family.build(), request)) <= TOLERANCE
