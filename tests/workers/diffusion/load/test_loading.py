"""A diffusion stage's loading options, against stock diffusers loaded and set up by hand."""

import json
import shutil
import threading

import diffusers
import pytest
import torch
import transformers
from diffusers import DiffusionPipeline
from diffusers.models import model_loading_utils
from PIL import ImageOps
from safetensors.torch import load_file, save_file

from omnistage import ConfigError, StageError, SyncOrchestrator
from omnistage.cli.overrides import overridden
from omnistage.orchestrator.config.loading import Source, read_source
from omnistage.orchestrator.config.schema import load_config
from omnistage.stages.types.diffusion import DiffusionOptions
from omnistage.workers.diffusion.load.dtypes import checkpoint_dtype
from omnistage.workers.diffusion.load.pipeline import load_pipe
from tests.support import PAINTER, ROOT, SMOL, distance
from tests.support.diffusion_loading import (
    SMALL,
    TRANSFORMER,
    WEIGHTS,
    as_cached,
    drawn,
    edit_json,
    painter,
    refusal,
    served,
    stage,
)
from tests.support.own_classes import MirrorPipeline

OWN = ROOT / "tests" / "support" / "own_classes.py"
FLOW = {"use_flow_sigmas": True, "prediction_type": "flow_prediction"}
DDPM = "google/ddpm-cifar10-32"


def picture(*args, **options):
    return served(*args, **options)[0].images[0]


@pytest.fixture(scope="module")
def plain():
    return drawn(painter())


@pytest.fixture(scope="module")
def configs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("configs") / "painter"
    return shutil.copytree(PAINTER, folder, ignore=shutil.ignore_patterns("*.safetensors"))


@pytest.fixture(scope="module")
def other_vae(tmp_path_factory):
    vae, folder = painter().vae, tmp_path_factory.mktemp("vae")
    vae.decoder.conv_out.bias.data += 0.3
    vae.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def sd(tmp_path_factory):
    """A tiny Stable Diffusion, with a ControlNet in a folder inside it."""
    torch.manual_seed(0)
    unet = diffusers.UNet2DConditionModel(
        sample_size=8,
        in_channels=8,
        out_channels=8,
        block_out_channels=(8, 16),
        layers_per_block=1,
        norm_num_groups=2,
        cross_attention_dim=32,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
    )
    parts, folder = painter(), tmp_path_factory.mktemp("sd")
    scheduler = diffusers.DDIMScheduler(steps_offset=1, clip_sample=False)
    diffusers.StableDiffusionPipeline(
        parts.vae, parts.text_encoder, parts.tokenizer, unet, scheduler, None, None, None, False
    ).save_pretrained(folder)
    control = diffusers.ControlNetModel.from_unet(
        unet, conditioning_embedding_out_channels=(4, 4, 4)
    )
    for weight in control.parameters():  # a new one adds zeros
        weight.data += 0.1 * torch.randn_like(weight)
    control.save_pretrained(folder / "edges")
    return folder


def test_dummy_weights_need_only_configs_and_are_the_same_on_every_load(configs, plain):
    output, replica = served(configs, load_format="dummy")
    torch.manual_seed(99)
    assert distance(output.images[0], picture(configs, load_format="dummy")) == 0
    assert distance(output.images[0], plain) > 20
    assert replica.ranks[0].weight_bytes == served()[1].ranks[0].weight_bytes


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_dummy_weights_have_the_dtypes_of_real_ones_and_give_finite_outputs(configs, dtype, device):
    options = DiffusionOptions(model=str(configs), load_format="dummy")
    pipe, real = load_pipe(options, dtype, torch.device(device), {}), painter(dtype=dtype)
    for name in ("transformer", "vae", "text_encoder", "text_encoder_2"):
        ours, theirs = (getattr(each, name) for each in (pipe, real))
        assert not any(layer.training for layer in ours.modules())
        assert {key: (w.dtype, w.device.type) for key, w in ours.named_parameters()} == {
            key: (w.dtype, device) for key, w in theirs.named_parameters()
        }
    image = drawn(pipe, SMALL | {"height": 16, "width": 16, "output_type": "pt"})
    assert image.isfinite().all() and image.std() > 0.01


@pytest.mark.system
def test_dummy_weights_for_a_hub_model_download_none(tmp_path):
    kwargs = {"cache_dir": str(tmp_path)}
    image = picture(DDPM, {"num_inference_steps": 1}, load_format="dummy", load_kwargs=kwargs)
    assert image.size == (32, 32)
    assert {path.suffix for path in tmp_path.glob("*/snapshots/*/*")} == {".json"}


def test_a_revision_is_the_one_that_loads_and_is_reported(tmp_path, other_vae, plain):
    as_cached(PAINTER, tmp_path, "ours/painter", "a" * 40)
    newer = shutil.copytree(PAINTER, tmp_path / "newer")
    shutil.copytree(other_vae, newer / "vae", dirs_exist_ok=True)
    offline = as_cached(newer, tmp_path, "ours/painter", "b" * 40, "next")
    expected = drawn(DiffusionPipeline.from_pretrained(newer))
    for options in (
        {"revision": "next", "load_kwargs": offline},
        {"load_kwargs": offline | {"revision": "next"}},
    ):
        output, replica = served("ours/painter", **options)
        assert replica.revision == "b" * 40
        assert distance(output.images[0], expected) <= 1 < distance(expected, plain)


def test_a_component_has_its_own_dtype_and_loses_no_precision_to_the_stages():
    options = load_config(stage(components={"vae": {"dtype": "float32"}})).stages["p"]
    pipe = load_pipe(options, torch.bfloat16, torch.device("cpu"), {})
    assert (pipe.transformer.dtype, pipe.vae.dtype) == (torch.bfloat16, torch.float32)
    assert pipe.vae.decoder.conv_out.weight.equal(painter().vae.decoder.conv_out.weight)
    assert "has no weights" in refusal(components={"tokenizer": {"dtype": "float32"}})


def test_a_variant_picks_its_files(tmp_path, other_vae, plain):
    model = shutil.copytree(PAINTER, tmp_path / "model")
    shutil.copy(other_vae / WEIGHTS, model / "vae" / "diffusion_pytorch_model.ema.safetensors")
    expected = drawn(DiffusionPipeline.from_pretrained(model, variant="ema"))
    assert distance(expected, plain) > 1
    assert distance(picture(model, variant="ema"), expected) <= 1
    assert distance(picture(model, load_kwargs={"variant": "ema"}), expected) <= 1


def test_a_models_own_code_runs_only_when_trusted(tmp_path, monkeypatch):
    monkeypatch.setattr("diffusers.utils.dynamic_modules_utils.HF_MODULES_CACHE", str(tmp_path))
    model = shutil.copytree(PAINTER, tmp_path / "model")
    shutil.copy(OWN, model / "mirror.py")
    edit_json(model / "model_index.json", _class_name=["mirror", "MirrorPipeline"])
    assert "`trust_remote_code: true`" in refusal(model)
    expected = drawn(MirrorPipeline.from_pretrained(PAINTER))
    assert distance(picture(model, trust_remote_code=True), expected) <= 1


@pytest.mark.system
def test_a_text_models_own_code_runs_only_when_trusted(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "run"))
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=49152, num_hidden_layers=1, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(tmp_path)
    transformers.AutoTokenizer.from_pretrained(SMOL).save_pretrained(tmp_path)
    (tmp_path / "own.py").write_text(
        "import transformers\n"
        "class Config(transformers.LlamaConfig): model_type = 'own'\n"
        "class Model(transformers.LlamaForCausalLM): config_class = Config\n"
    )
    classes = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    edit_json(tmp_path / "config.json", model_type="own", auto_map=classes)
    with pytest.raises(StageError, match="trust_remote_code"):
        SyncOrchestrator(stage(tmp_path, type="text")).start()
    ask = {"prompt": "Hi", "max_tokens": 2, "ignore_eos": True}
    output, _ = served(tmp_path, ask, type="text", trust_remote_code=True)
    assert len(output.token_ids) == 2


def test_a_single_file_loads_with_the_components_that_it_lacks(tmp_path, plain):
    weights = load_file(TRANSFORMER)
    weights["proj_out.bias"] += 0.5
    save_file(weights, file := tmp_path / "tuned.v2.safetensors")
    config = {"config": str(PAINTER)}
    lacking = {name: {} for name in ("vae", "text_encoder", "text_encoder_2")}
    others = {name: part for name, part in painter().components.items() if name in lacking}
    expected = drawn(diffusers.FluxPipeline.from_single_file(str(file), **others, **config))
    assert "Say where they are in `components`" in refusal(file, load_kwargs=config)
    output, replica = served(file, load_kwargs=config, components=lacking)
    assert distance(output.images[0], expected) <= 1 < distance(expected, plain)
    assert distance(picture(components={"transformer": {"model": str(file)}}), expected) <= 1
    _, untuned = served(TRANSFORMER, load_kwargs=config, components=lacking)
    assert replica.revision.startswith("local2-") and replica.revision != untuned.revision
    assert checkpoint_dtype(file, None) == torch.float32


def test_a_single_file_serves_as_a_config_and_an_unknown_one_needs_configs(sd):
    assert "does not recognise the weights" in refusal(sd / "unet" / WEIGHTS)
    settings = [f"model.load_kwargs.config={sd}", "model.inline=true"]
    settings += ["model.components={vae: {}, text_encoder: {}}", "model.max_batch_size=1"]
    settings += ["model.device=cpu"]
    ask = {"prompt": "noon", "num_inference_steps": 2}
    with SyncOrchestrator(overridden(read_source(sd / "unet" / WEIGHTS), settings)) as omni:
        image = omni.generate(ask, seed=1)["model"].images[0]
    assert distance(image, drawn(DiffusionPipeline.from_pretrained(sd), ask)) <= 1


def test_another_pipeline_class_takes_the_same_folder_and_an_added_component(sd, plain):
    ask = {"prompt": "noon", "image": plain.resize((32, 32)), "num_inference_steps": 3}
    name = "StableDiffusionImg2ImgPipeline"
    expected = drawn(getattr(diffusers, name).from_pretrained(sd), ask)
    assert distance(picture(sd, ask, pipeline_class=name), expected) <= 1

    name = "StableDiffusionControlNetPipeline"
    control = diffusers.ControlNetModel.from_pretrained(sd / "edges")
    expected = drawn(getattr(diffusers, name).from_pretrained(sd, controlnet=control), ask)
    added = {"controlnet": {"model": str(sd), "subfolder": "edges"}}
    assert distance(picture(sd, ask, pipeline_class=name, components=added), expected) <= 1
    assert "needs 'controlnet'" in refusal(sd, pipeline_class=name)
    assert "another `pipeline_class`" in refusal(sd, components=added)


def test_a_pipeline_or_a_component_may_be_of_the_users_own_class(plain):
    mirrored = drawn(MirrorPipeline.from_pretrained(PAINTER))
    assert distance(picture(pipeline_class=f"{OWN}:MirrorPipeline"), mirrored) <= 1
    assert distance(mirrored, plain) > 1
    negative = picture(components={"vae": {"class": "tests.support.own_classes:NegativeVAE"}})
    assert distance(negative, ImageOps.invert(plain)) <= 1


def test_components_are_replaced_and_dropped(other_vae, plain):
    ask = SMALL | {"prompt": None, "prompt_embeds": torch.ones(1, 8, 32)}
    ask["pooled_prompt_embeds"] = torch.ones(1, 32)
    pipe = painter(vae=diffusers.AutoencoderKL.from_pretrained(other_vae), text_encoder_2=None)
    components = {
        "vae": {"model": str(other_vae)},
        "text_encoder": {"model": str(PAINTER)},
        "tokenizer": {"model": str(PAINTER / "tokenizer")},
        "scheduler": {"load_kwargs": {"shift": 5.0}},
        "text_encoder_2": None,
    }
    pipe.scheduler = type(pipe.scheduler).from_config(pipe.scheduler.config, shift=5.0)
    output, replica = served(ask=ask, components=components)
    assert distance(output.images[0], drawn(pipe, ask)) <= 1
    kept = (pipe.vae, pipe.transformer, pipe.text_encoder)
    assert replica.ranks[0].weight_bytes == 4 * sum(model.num_parameters() for model in kept)


@pytest.mark.parametrize(
    ("options", "kind", "changes"),
    [
        ({"flow_shift": 7}, "FlowMatchEulerDiscreteScheduler", {"shift": 7}),
        (
            {"scheduler_config": {"shift_terminal": 0.1}},
            "FlowMatchEulerDiscreteScheduler",
            {"shift_terminal": 0.1},
        ),
        (
            {"scheduler": "UniPCMultistepScheduler", "scheduler_config": FLOW, "flow_shift": 5},
            "UniPCMultistepScheduler",
            FLOW | {"flow_shift": 5},
        ),
    ],
)
def test_the_scheduler_is_chosen_and_tuned(options, kind, changes, plain):
    pipe = painter()
    pipe.scheduler = getattr(diffusers, kind).from_config(pipe.scheduler.config, **changes)
    expected = drawn(pipe)
    assert distance(picture(**options), expected) <= 1 < distance(expected, plain)


def test_flow_shift_is_refused_without_flow_matching(sd):
    assert "DDIMScheduler is not set up for flow" in refusal(sd, flow_shift=3)
    told = refusal(sd, flow_shift=3, scheduler="UniPCMultistepScheduler")
    assert "`use_flow_sigmas: true`" in told


def save_wan(folder):
    """A tiny Wan with two transformers and no text encoder, and a request for it."""
    torch.manual_seed(0)
    sizes = {"num_attention_heads": 1, "attention_head_dim": 12, "text_dim": 8, "ffn_dim": 8}
    first, second = (diffusers.WanTransformer3DModel(num_layers=1, **sizes) for _ in range(2))
    vae = diffusers.AutoencoderKLWan(base_dim=3, dim_mult=[1, 1, 1, 1], num_res_blocks=1)
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
    pipe = diffusers.WanPipeline(None, None, vae, scheduler, first, second, boundary_ratio=0.9)
    pipe.save_pretrained(folder)
    ask = {"prompt_embeds": torch.ones(1, 4, 8), "guidance_scale": 1, "num_inference_steps": 4}
    return pipe, ask | {"height": 32, "width": 32, "num_frames": 1, "output_type": "pil"}


def frame(*args, **options):
    output, _ = served(*args, components={"tokenizer": None, "text_encoder": None}, **options)
    return output.video[0][0]


def test_the_boundary_ratio_moves_the_switch_between_two_transformers(tmp_path):
    pipe, ask = save_wan(tmp_path)
    (saved,) = drawn(pipe, ask)
    pipe.register_to_config(boundary_ratio=0.1)
    (expected,) = drawn(pipe, ask)
    ours = frame(tmp_path, ask, boundary_ratio=0.1)
    assert distance(ours, expected) <= 1 < distance(expected, saved)


def test_vae_tiling_takes_the_vaes_own_tile_sizes(tmp_path):
    pipe, ask = save_wan(tmp_path)
    (whole,) = drawn(pipe, ask)
    sizes = {"tile_sample_min_height": 16, "tile_sample_stride_height": 8}
    pipe.vae.enable_tiling(**sizes)
    (tiled,) = drawn(pipe, ask)
    assert distance(frame(tmp_path, ask, vae_tiling=sizes), tiled) <= 1 < distance(tiled, whole)


@pytest.mark.parametrize("parallel", [False, True])
def test_parallel_loading_reads_shards_on_other_threads(tmp_path, monkeypatch, plain, parallel):
    painter().save_pretrained(tmp_path, max_shard_size="3MB")
    read, threads = model_loading_utils.load_state_dict, set()

    def noted(*args, **kwargs):
        threads.add(threading.current_thread().name)
        return read(*args, **kwargs)

    monkeypatch.setattr(model_loading_utils, "load_state_dict", noted)
    assert distance(picture(tmp_path, parallel_loading=parallel), plain) <= 1
    assert {name.startswith("ThreadPool") for name in threads} == {parallel}


def test_vae_tiling_decodes_a_large_picture_in_tiles():
    pipe, ask = painter(), SMALL | {"width": 128}
    whole = drawn(pipe, ask)
    pipe.vae.enable_tiling()
    tiled = drawn(pipe, ask)
    assert distance(picture(ask=ask, vae_tiling=True), tiled) <= 1 < distance(tiled, whole)


@pytest.mark.parametrize(("slicing", "batches"), [(False, [2]), (True, [1, 1])])
def test_vae_slicing_decodes_a_list_of_prompts_one_by_one(monkeypatch, slicing, batches):
    ask = SMALL | {"prompt": ["dawn sky", "noon sky"]}
    expected = drawn(painter(), ask)
    decode, seen = diffusers.AutoencoderKL._decode, []
    monkeypatch.setattr(
        diffusers.AutoencoderKL, "_decode", lambda vae, z: seen.append(len(z)) or decode(vae, z)
    )
    image = picture(ask=ask, vae_slicing=slicing)
    assert seen[-len(batches) :] == batches and distance(image, expected) <= 1


@pytest.mark.parametrize("option", ["vae_slicing", "vae_tiling"])
def test_vae_options_are_refused_without_a_vae(option):
    assert f"{option}: this model has no VAE" in refusal(components={"vae": None}, **{option: True})


def test_vae_tiling_is_refused_where_the_switch_does_nothing(tmp_path):
    sizes = {"encoder_block_out_channels": (8, 8, 8, 8), "decode_block_out_channels": (8, 8, 8, 8)}
    diffusers.AutoencoderKLCosmos(num_layers=1, **sizes).save_config(tmp_path)
    options = {"components": {"vae": {"model": str(tmp_path)}}, "load_format": "dummy"}
    pipeline = {"pipeline_class": f"{OWN}:BarePipeline", "vae_tiling": True}
    assert "AutoencoderKLCosmos has no tiling" in refusal(**options, **pipeline)


@pytest.mark.parametrize(
    ("options", "told"),
    [
        ({"pipeline_class": "FluxPipline"}, "did you mean 'FluxPipeline'"),
        ({"pipeline_class": "AutoencoderKL"}, "is not a DiffusionPipeline"),
        ({"components": {"vea": None}}, "did you mean 'vae'"),
        ({"components": {"vae": {"subfolder": "none"}}}, "components.vae.subfolder: "),
        ({"components": {"vae": {"class": f"{OWN}:NegativeVEA"}}}, "components.vae.class: "),
        ({"scheduler": "EulerDiscreteSchedular"}, "did you mean 'EulerDiscreteScheduler'"),
        ({"scheduler": "UniPCMultistepScheduler"}, "use_flow_sigmas: true"),
        ({"scheduler_config": {"shfit": 3}}, "did you mean 'shift'"),
        (
            {"flow_shift": 3, "scheduler_config": {"use_dynamic_shifting": True}},
            "add `scheduler_config: {use_dynamic_shifting: false}`",
        ),
        ({"boundary_ratio": 0.5}, "no second transformer"),
        ({"parallel_loading": True}, "parallel_loading: has no effect"),
        ({"vae_tiling": {"tile_sample_min_height": 32}}, "unknown key"),
    ],
)
def test_an_option_that_does_not_fit_the_model_is_refused_at_the_start(options, told):
    assert told in refusal(**options)


@pytest.mark.parametrize(
    ("options", "told"),
    [
        ({"revision": "main"}, "revision: is for a hub id"),
        ({"model": DDPM, "revision": "a", "load_kwargs": {"revision": "a"}}, "revision: `load_"),
        ({"variant": "a", "load_kwargs": {"variant": "a"}}, "variant: `load_"),
        (
            {"trust_remote_code": False, "load_kwargs": {"trust_remote_code": True}},
            "trust_remote_code: `load_",
        ),
        ({"components": {"vae": None}, "load_kwargs": {"vae": None}}, "components.vae: `load_"),
        ({"flow_shift": 2, "scheduler_config": {"shift": 2}}, "flow_shift: `scheduler_config"),
        ({"load_format": "dummy", "variant": "fp16"}, "variant: has no effect"),
        ({"load_format": "dummy", "model": TRANSFORMER}, "load_format: dummy needs configs"),
        ({"model": "missing.safetensors"}, "model: 'missing.safetensors' is not a hub id"),
        ({"model": TRANSFORMER, "type": "text"}, "model: .* is not a folder"),
        ({"pipeline_class": "./none.py:Own"}, "pipeline_class: there is no file"),
        ({"components": {"vae": {"model": "./none"}}}, "components.vae.model: './none'"),
    ],
)
def test_a_wrong_option_is_refused_before_anything_loads(options, told):
    with pytest.raises(ConfigError, match=f"stages.p.{told}"):
        load_config(stage(**options))


def test_paths_start_from_the_config_and_from_the_working_folder_in_a_setting(monkeypatch):
    relative = {
        "model": f"stage_configs/painter/transformer/{WEIGHTS}",
        "load_kwargs": {"config": "stage_configs/painter"},
        "pipeline_class": "tests/support/own_classes.py:MirrorPipeline",
        "components": {
            "vae": {
                "model": "stage_configs/painter",
                "class": "tests/support/own_classes.py:NegativeVAE",
            }
        },
    }
    monkeypatch.chdir(PAINTER)
    written = load_config(Source(stage(**relative), "config", ROOT)).stages["p"]
    monkeypatch.chdir(ROOT)
    settings = [f"p.{k}={v if isinstance(v, str) else json.dumps(v)}" for k, v in relative.items()]
    typed = load_config(overridden(Source(stage(), "config", PAINTER), settings)).stages["p"]
    assert typed == written
    assert written.components["vae"].model == written.load_kwargs["config"] == str(PAINTER)
    assert (written.model, written.pipeline_class) == (str(TRANSFORMER), f"{OWN}:MirrorPipeline")
