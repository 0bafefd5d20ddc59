"""The file formats that diffusers' loaders read, each against the stock pipeline with that file."""

import functools
import json
from contextlib import ExitStack

import diffusers
import pytest
import torch

from omnistage import ConfigError, InvalidRequest
from tests.families import FAMILIES, TOLERANCE, gap
from tests.families.parts import BLOCKS, WIDTH
from tests.support.lora_files import (
    ATTENTION,
    KOHYA,
    MODELS,
    RANK,
    VISIBLE,
    bench,
    kronecker,
    own_shapes,
    pairs,
    shapes,
    write,
)

CLIP = r"_proj$|fc[12]$"
SQUARE = (WIDTH, WIDTH)
ALPHAS = (2, 2, 3)
CHOICE = {"x": 0.7}


@pytest.fixture(scope="module")
def stages():
    """Gives a function that returns a family's stage, which starts on first use."""
    with ExitStack() as stack:

        @functools.cache
        def stage(name, **options):
            options |= {"max_batch_size": 1, "rows_per_step": None}
            return stack.enter_context(bench(name, **options))

        yield stage


def tried(stage, file, stock_file=None, **options):
    """Add an adapter, check its picture, remove it, and return its unmatched keys."""
    before = stage.state()
    added = stage.add("x", file, **options)
    if stock_file:
        stage.files["x"] = stock_file, {}
    try:
        stage.check(stage.ask(CHOICE))
        assert stage.listed()["x"].unmatched_keys == added.unmatched_keys
    finally:
        stage.omni.remove_lora("p", "x")
    assert stage.state() == before
    return added.unmatched_keys


def flat(layers, prefix):
    return {prefix + name.replace(".", "_"): shape for name, shape in layers.items()}


def prefixed(layers, prefix):
    return {prefix + name: shape for name, shape in layers.items()}


def clip(model, prefix):
    return flat(shapes(model, r"[qkvt]_proj$|fc[12]$"), f"{prefix}_text_model_")


def plain(pipe):
    """Return an adapter's weights for the denoiser and each CLIP encoder."""
    loadable = [name for name in pipe._lora_loadable_modules if pipe.components.get(name)]
    names = [name for name in loadable if name != "transformer_2"]
    return pairs(own_shapes(pipe, **{n: CLIP if "text" in n else ATTENTION for n in names}))


def half_precision(pipe):
    return {key: tensor.to(torch.bfloat16) for key, tensor in plain(pipe).items()}


def mixed_ranks(pipe):
    first, second = (own_shapes(pipe, unet=pattern) for pattern in ("to_[qk]$", "to_v$"))
    return pairs(first, rank=2) | pairs(second, rank=6)


def old_processors(pipe):
    layers = own_shapes(pipe, unet=ATTENTION)
    names = (name.removesuffix(".0").replace(".to_", ".processor.to_") + "_lora" for name in layers)
    return pairs(dict(zip(names, layers.values(), strict=True)), ("down", "up"))


def old_diffusers(pipe):
    text = prefixed(shapes(pipe.text_encoder, CLIP), "text_encoder.text_model.")
    unet = pairs(own_shapes(pipe, unet=ATTENTION), ("lora.down", "lora.up"))
    return unet | pairs(text, ("lora_linear_layer.down", "lora_linear_layer.up"))


def dora(pipe):
    layers = own_shapes(pipe, unet=ATTENTION)
    lengths = {
        f"{name}.lora_magnitude_vector": torch.rand(rows) + 1 for name, (rows, _) in layers.items()
    }
    return pairs(layers) | lengths


def kohya_sd(pipe):
    pattern = rf"{ATTENTION}|ff\.net|proj_(in|out)$|conv[12]$|samplers|shortcut|time_emb_proj"
    layers = flat(shapes(pipe.unet, pattern), "lora_unet_") | clip(pipe.text_encoder, "lora_te")
    return pairs(layers, KOHYA, alphas=ALPHAS)


def kohya_dora(pipe):
    """diffusers drops the magnitudes."""
    layers = flat(shapes(pipe.unet), "lora_unet_")
    lengths = {f"{name}.dora_scale": torch.ones(rows, 1) for name, (rows, _) in layers.items()}
    return pairs(layers, KOHYA, alphas=ALPHAS) | lengths


SGM = {
    "down_blocks.0.resnets.0.conv1": "input_blocks.1.0.in_layers.2",
    "down_blocks.0.resnets.0.time_emb_proj": "input_blocks.1.0.emb_layers.1",
    "down_blocks.0.downsamplers.0.conv": "input_blocks.2.0.op",
    "down_blocks.1.resnets.0.conv_shortcut": "input_blocks.3.0.skip_connection",
    "down_blocks.1.attentions.0": "input_blocks.3.1",
    "mid_block.resnets.0.conv2": "middle_block.0.out_layers.3",
    "mid_block.attentions.0": "middle_block.1",
    "up_blocks.0.attentions.0": "output_blocks.0.1",
    "up_blocks.0.attentions.1": "output_blocks.1.1",
    "up_blocks.0.upsamplers.0": "output_blocks.1.2",
}


def kohya_sdxl(pipe):
    layers = {}
    for ours, theirs in SGM.items():
        layers |= shapes(pipe.unet.get_submodule(ours), "", f"{theirs}.")
    layers = flat({name.rstrip("."): shape for name, shape in layers.items()}, "lora_unet_")
    layers |= clip(pipe.text_encoder, "lora_te1")
    layers |= flat(shapes(pipe.text_encoder_2, CLIP), "lora_te2_")
    return pairs(layers, KOHYA, alphas=ALPHAS)


def double_blocks(count):
    """Under Black Forest Labs' names."""
    rows = {"attn.qkv": 3, "attn.proj": 1, "mlp.0": 4, "mod.lin": 6}
    parts = {name: (n * WIDTH, WIDTH) for name, n in rows.items()} | {"mlp.2": (WIDTH, 4 * WIDTH)}
    blocks = (f"double_blocks.{i}.{stream}_" for i in range(count) for stream in ("img", "txt"))
    return {block + name: shape for block in blocks for name, shape in parts.items()}


def single_blocks(count, fused):
    """The converters split `linear1` at the published model's width."""
    parts = {"linear2": (WIDTH, 5 * WIDTH), "modulation.lin": (3 * WIDTH, WIDTH)}
    parts |= {"linear1": (7 * 3072, WIDTH)} if fused else {}
    return {f"single_blocks.{i}.{n}": shape for i in range(count) for n, shape in parts.items()}


def kohya_flux(pipe):
    layers = flat(double_blocks(2) | single_blocks(2, fused=False), "lora_unet_")
    return pairs(layers | clip(pipe.text_encoder, "lora_te1"), KOHYA, alphas=ALPHAS)


def comfy_flux(pipe):
    return pairs(prefixed(double_blocks(2), "diffusion_model."), KOHYA)


def onetrainer_flux(pipe):
    return pairs(flat(shapes(pipe.transformer), "lora_transformer_"), KOHYA, alphas=ALPHAS)


def xlabs(pipe):
    parts = {"qkv": (3 * WIDTH, WIDTH), "proj": SQUARE}
    layers = {
        f"double_blocks.{i}.processor.{name}_lora{stream}": shape
        for i in range(2)
        for stream in (1, 2)
        for name, shape in parts.items()
    }
    return pairs(layers, ("down", "up"))


def wan_layers():
    parts = [f"{kind}_attn.{each}" for kind in ("self", "cross") for each in "qkvo"]
    return {f"blocks.{i}.{n}": SQUARE for i in range(BLOCKS) for n in (*parts, "ffn.0", "ffn.2")}


def original_wan(pipe):
    return pairs(prefixed(wan_layers(), "diffusion_model."))


def wan_with_biases(pipe):
    layers = prefixed(wan_layers(), "diffusion_model.")
    biases = {f"{name}.diff_b": torch.randn(WIDTH) / 4 for name in layers}
    return pairs(layers, KOHYA, alphas=ALPHAS) | biases


def musubi_wan(pipe):
    return pairs(flat(wan_layers(), "lora_unet_"), KOHYA, alphas=ALPHAS)


def kohya(pipe):
    return pairs(flat(shapes(pipe.transformer), "lora_unet_"), KOHYA, alphas=ALPHAS)


def comfy(pipe):
    return pairs(shapes(pipe.transformer, prefix="diffusion_model."))


def bare_with_alphas(pipe):
    return pairs(shapes(pipe.transformer), KOHYA, alphas=ALPHAS)


def diffsynth(pipe):
    return pairs(shapes(pipe.transformer), ("lora_A.default", "lora_B.default"))


def lokr(pipe):
    return kronecker(shapes(pipe.transformer, prefix="diffusion_model."))


def flux2_layers():
    parts = {"img_attn.qkv": (3 * WIDTH, WIDTH), "img_attn.proj": SQUARE}
    single = {"single_blocks.0.linear2": (WIDTH, 4 * WIDTH)}
    return prefixed(parts, "double_blocks.0.") | single


def original_flux2(pipe):
    return pairs(prefixed(flux2_layers(), "diffusion_model."))


def kohya_flux2(pipe):
    return pairs(flat(flux2_layers(), "lora_unet_"), KOHYA, alphas=ALPHAS)


def lycoris(pipe):
    return kronecker(flat(shapes(pipe.transformer), "lycoris_"))


def cases(formats, *marks):
    return [
        pytest.param(name, make, id=f"{name}-{make.__name__}", marks=marks)
        for name, makers in formats.items()
        for make in makers
    ]


COMMON = {
    "sd": [half_precision, mixed_ranks, old_processors, old_diffusers, dora, kohya_sd, kohya_dora],
    "flux": [kohya_flux, comfy_flux, onetrainer_flux, xlabs],
}
OTHERS = {
    "flux2": [original_flux2, kohya_flux2, lycoris],
    "sdxl": [kohya_sdxl],
    "wan": [original_wan, wan_with_biases, musubi_wan],
    "qwen-image": [kohya, comfy, bare_with_alphas, diffsynth],
    "z-image": [kohya, comfy, diffsynth, lokr],
    "ltx": [comfy],
}
WITH_LOADERS = {
    name: [plain]
    for name, family in FAMILIES.items()
    if hasattr(getattr(diffusers, family.pipeline), "load_lora_weights")
}


@pytest.mark.parametrize(
    ("name", "make"),
    cases(COMMON) + cases(OTHERS, pytest.mark.system) + cases(WITH_LOADERS, pytest.mark.system),
)
@pytest.mark.usefixtures("small_edits")
def test_a_format_paints_as_in_stock_and_all_its_keys_match(stages, name, make, tmp_path):
    stage = stages(name)
    torch.manual_seed(0)
    tensors, stock_file = make(stage.pipe), None
    if make in (kohya_sd, kohya_dora, kohya_sdxl):  # diffusers misreads unequal alphas in these
        stock_file = write(tmp_path / "folded.safetensors", with_alphas_folded(tensors))
    assert tried(stage, write(tmp_path / "x.safetensors", tensors), stock_file) == []


def with_alphas_folded(tensors):
    folded = {key: value for key, value in tensors.items() if not key.endswith(".alpha")}
    for key in tensors.keys() - folded.keys():
        up = key.replace(".alpha", ".lora_up.weight")
        folded[up] = folded[up] * tensors[key] / RANK
    return folded


@pytest.mark.parametrize("suffix", [".safetensors", ".bin"])
def test_a_trainers_folder_stands_for_its_adapter(stages, suffix, tmp_path):
    stage = stages("sd")
    file = write(tmp_path / f"pytorch_lora_weights{suffix}", plain(stage.pipe))
    write(tmp_path / "optimizer.bin", {"step": torch.ones(1)})
    assert stage.add("x", tmp_path).unmatched_keys == []
    stage.files["x"] = file, {}
    stage.check(stage.ask(CHOICE))
    stage.omni.remove_lora("p", "x")


def test_alphas_in_the_metadata_scale_the_adapter(stages, tmp_path):
    stage = stages("sd")
    tensors, targets = plain(stage.pipe), ["q_proj", "k_proj", "v_proj", "out_proj", "fc1", "fc2"]
    configs = {
        "unet": {
            "lora_alpha": 1,
            "alpha_pattern": {"to_v": 6},
            "target_modules": ["to_q", "to_k", "to_v", "to_out.0"],
        },
        "text_encoder": {"lora_alpha": 1, "use_rslora": True, "target_modules": targets},
    }
    settings = {
        f"{name}.{key}": value
        for name, config in configs.items()
        for key, value in (config | {"r": RANK}).items()
    }
    metadata = {"lora_adapter_metadata": json.dumps(settings)}
    assert tried(stage, write(tmp_path / "x.safetensors", tensors, metadata)) == []
    stage.files["y"] = write(tmp_path / "y.safetensors", tensors), {}
    assert gap(*(stage.stock(stage.ask({name: 0.7})) for name in "xy")) > VISIBLE


@pytest.mark.system
def test_load_kwargs_reach_wans_second_transformer(stages, tmp_path):
    stage = stages("wan-two")
    file = write(tmp_path / "x.safetensors", original_wan(stage.pipe))
    stage.add("first", file)
    second = stage.add("second", file, load_kwargs={"load_into_transformer_2": True})
    assert second.unmatched_keys == []
    choices = {"first": 1.0}, {"second": 0.7}, {"first": 1.0, "second": 0.7}
    stage.check(*map(stage.ask, choices))
    assert gap(*(stage.stock(stage.ask({name: 1.0})) for name in choices[2])) > VISIBLE
    for name in choices[2]:
        stage.omni.remove_lora("p", name)


def test_a_partly_matching_adapter_loads_and_lists_the_other_keys(stages, tmp_path):
    stage = stages("sd", partial_loras=True)
    names = "unet.absent.to_q", "text_encoder.encoder.layers.7.mlp.fc1", "text_encoder_2.fc1"
    strays = pairs(dict.fromkeys(names, SQUARE), seed=1)
    file = write(tmp_path / "x.safetensors", strays | plain(stage.pipe))
    assert sorted(tried(stage, file)) == sorted(strays)


def test_keys_that_match_nothing_are_told_from_others_with_equal_values(stages, tmp_path):
    stage = stages("sd", partial_loras=True)
    names = "unet.absent.processor.to_q_lora", "text_encoder.absent.fc1.lora_linear_layer"
    strays = pairs(dict.fromkeys(names, SQUARE), ("down", "up"))
    text = {key: tensor for key, tensor in old_diffusers(stage.pipe).items() if "text" in key}
    tensors = strays | old_processors(stage.pipe) | text
    file = write(tmp_path / "x.bin", {k: torch.full_like(v, 0.2) for k, v in tensors.items()})
    assert sorted(tried(stage, file)) == sorted(strays)


@pytest.mark.system
def test_a_float32_file_matches_in_full_on_a_bfloat16_model(tmp_path):
    def prepare(pipe):
        pipe.to(torch.bfloat16)

    options = {"dtype": "bfloat16", "max_batch_size": 1, "rows_per_step": None}
    with bench("flux", prepare, **options) as stage:
        file = write(tmp_path / "x.safetensors", plain(stage.pipe))
        assert stage.add("x", file).unmatched_keys == []
        stage.check(stage.ask(CHOICE))


def beyond_two_blocks(key):
    return "single" in key or int(key.split(".")[2]) >= 2


@pytest.mark.system
def test_fals_format_loads_the_blocks_that_the_model_has(stages, tmp_path):
    layers = double_blocks(19) | single_blocks(38, fused=True) | {"final_layer.linear": (16, WIDTH)}
    tensors = pairs(prefixed(layers, "base_model.model."))
    stage = stages("flux-double", partial_loras=True)
    unmatched = tried(stage, write(tmp_path / "x.safetensors", tensors))
    assert len(unmatched) == 2 * (17 * 14 + 38 * 6) and all(map(beyond_two_blocks, unmatched))


def test_an_adapter_that_matches_in_part_is_refused_and_leaves_no_trace(stages, tmp_path):
    stage = stages("sd")
    before, strays = stage.state(), pairs({"unet.no_such_block.to_q": SQUARE})
    with pytest.raises(InvalidRequest, match=r"no_such_block.*partial_loras"):
        stage.add("x", write(tmp_path / "x.safetensors", plain(stage.pipe) | strays))
    assert stage.state() == before and stage.listed() == {}


NORM = "transformer.transformer_blocks.0.attn.norm_q.weight"


def norms_alone(pipe):
    return {NORM: torch.full((WIDTH // 2,), 5.0)}


def norms(pipe):
    return pairs(own_shapes(pipe, transformer=ATTENTION)) | norms_alone(pipe)


def widened(pipe):
    wide = {"transformer.x_embedder": (WIDTH, 32)}
    return pairs(own_shapes(pipe, transformer=ATTENTION) | wide)


def fused_lokr(pipe):
    return kronecker(prefixed(flux2_layers(), "diffusion_model."))


@pytest.mark.parametrize(
    ("name", "make"), cases({"flux": [norms, norms_alone, widened], "flux2": [fused_lokr]})
)
def test_add_lora_refuses_to_change_the_models_own_weights(stages, name, make, tmp_path):
    stage = stages(name)
    other = pairs(own_shapes(stage.pipe, transformer=r"x_embedder$|to_out\.0$"))
    stage.add("other", write(tmp_path / "other.safetensors", other))
    before = stage.state()
    try:
        with pytest.raises(InvalidRequest, match=r"the model's own weights.*`lora_path`"):
            stage.add("x", write(tmp_path / "x.safetensors", make(stage.pipe)))
        assert stage.state() == before and list(stage.listed()) == ["other"]
        stage.check(stage.ask(None), stage.ask({"other": 1.0}))
    finally:
        stage.omni.remove_lora("p", "other")


def original_control(pipe):
    ends = {
        "img_in": (WIDTH, 32),
        "txt_in": SQUARE,
        "time_in.in_layer": (WIDTH, 256),
        "time_in.out_layer": SQUARE,
        "vector_in.in_layer": SQUARE,
        "vector_in.out_layer": SQUARE,
        "final_layer.linear": (16, WIDTH),
        "final_layer.adaLN_modulation.1": (2 * WIDTH, WIDTH),
    }
    blocks = [f"double_blocks.{i}.{stream}_attn" for i in range(19) for stream in ("img", "txt")]
    blocks += [f"single_blocks.{i}" for i in range(38)]
    names = (f"{block}.norm.{kind}_norm.scale" for block in blocks for kind in ("query", "key"))
    gains = {name: torch.full((WIDTH // 2,), 1.5) for name in names}
    return pairs(ends | double_blocks(19) | single_blocks(38, fused=True)) | gains


@pytest.mark.parametrize(
    ("name", "make"),
    cases({"flux-control": [widened]})
    + cases(
        {"flux": [norms, norms_alone], "flux2": [fused_lokr], "flux-control": [original_control]},
        pytest.mark.system,
    ),
)
def test_lora_path_may_change_the_model_which_stays_so_through_sleep(name, make, tmp_path):
    file = write(tmp_path / "x.safetensors", make(MODELS[name].build()))
    options = {"lora_path": str(file), "max_batch_size": 1, "rows_per_step": None}
    with bench(name, partial_loras=make is original_control, **options) as stage:
        request, pipe = stage.ask(None), stage.family.build()
        pipe.load_lora_weights(file)
        expected = stage.family.stock(pipe, request)
        assert gap(stage.paint(request), expected) <= TOLERANCE
        if name != "flux-control":  # which cannot run without the adapter
            assert gap(stage.stock(request), expected) > VISIBLE
        unmatched = stage.listed()["default"].unmatched_keys
        assert all(map(beyond_two_blocks, unmatched))
        assert bool(unmatched) == (make is original_control)
        with pytest.raises(InvalidRequest, match="has changed the model's own weights"):
            stage.omni.remove_lora("p", "default")
        stage.omni.sleep("p", level=2)
        stage.omni.wake_up("p")
        assert gap(stage.paint(request), expected) <= TOLERANCE


def test_a_lora_path_that_matches_no_layer_stops_the_start(tmp_path):
    file = write(tmp_path / "x.safetensors", pairs({"transformer.nowhere": SQUARE}))
    told = r"lora_path: .*no layer.*transformer\.nowhere"
    with pytest.raises(ConfigError, match=told), bench("flux", lora_path=str(file)):
        pass
