"""Adapters on a diffusion stage. Expected pictures come from the stock pipeline, after
`load_lora_weights` and `set_adapters`."""

import functools
from contextlib import ExitStack, contextmanager

import diffusers
import pytest
import torch
from msgspec import structs

from omnistage import ConfigError, InvalidRequest, Preview
from omnistage.workers.diffusion import engine
from tests.families import TOLERANCE, gap
from tests.support import together
from tests.support.diffusion import without_coder_trial
from tests.support.diffusion_lora import (
    WORDS,
    A,
    B,
    adapters,
    held,
    peft_layers,
    through_every_change,
)
from tests.support.lora_files import MODELS, VISIBLE, bench, own_shapes, pairs, saved_model, write
from tests.support.painter import UNBATCHED


@contextmanager
def stocked(name, folder, *args, **options):
    with bench(name, *args, **options) as stage:
        for own, file in adapters(name, folder).items():
            stage.add(own, file)
        yield stage


@pytest.fixture(scope="module")
def flux(tmp_path_factory):
    with stocked("flux", tmp_path_factory.mktemp("flux")) as stage:
        yield stage


@pytest.fixture(scope="module")
def sd(tmp_path_factory):
    with ExitStack() as stack:
        with without_coder_trial():
            folder = tmp_path_factory.mktemp("sd")
            stage = stack.enter_context(stocked("sd", folder, prompt_cache_memory="1MB"))
        yield stage


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return adapters("flux", tmp_path_factory.mktemp("files"))


def test_a_scale_leaves_nothing_behind_for_the_next(flux):
    requests = [flux.ask({"a": scale}) for scale in (1.0, 0.3, 1.0)]
    first, second, third = map(flux.paint, requests)
    assert gap(first, third) == 0 and gap(first, second) > VISIBLE
    assert gap(first, flux.stock(requests[0])) <= TOLERANCE
    assert gap(second, flux.stock(requests[1])) <= TOLERANCE


@pytest.mark.system
def test_fifty_cycles_of_one_adapter_two_and_none_change_no_output(flux):
    brief = {"num_inference_steps": 1, "output_type": "latent"}
    requests = [flux.ask(lora, 0, **brief) for lora in (A, {"a": 0.7, "b": 0.3}, None)]
    expected = [flux.stock(request) for request in requests]
    assert not any(torch.allclose(expected[i - 1], expected[i], atol=0.1) for i in range(3))
    first = list(map(flux.paint, requests))
    torch.testing.assert_close(first, expected, atol=1e-4, rtol=1e-4)
    for _ in range(50):
        for request, latents in zip(requests, first, strict=True):
            assert torch.equal(flux.paint(request), latents)


def test_requests_share_a_forward_whatever_their_adapters_and_scales(flux):
    choices = [A, None, {"a": 0.5}, {"a": 1.0, "b": -0.5}, A, B, {"b": -0.5, "a": 1.0}, {}]
    stats = flux.check(*(flux.ask(lora, 2 * i) for i, lora in enumerate(choices)))
    assert [each.largest_batch for each in stats] == [8] * 8
    assert "lora" not in flux.omni.health()["p"][0].reason


def test_a_bare_name_means_a_scale_of_one(flux):
    assert gap(flux.paint(flux.ask("b")), flux.stock(flux.ask(B))) <= TOLERANCE


def test_an_unknown_adapter_fails_only_its_request(flux):
    bad, good = together(flux.omni, [flux.ask({"word": 1.0}), flux.ask(A)])
    assert isinstance(bad, InvalidRequest) and "did you mean 'words'" in str(bad)
    assert gap(flux.made(good), flux.stock(flux.ask(A))) <= TOLERANCE


@pytest.mark.parametrize("lora", [{"a": 0.6}, {}])
def test_adding_and_removing_adapters_does_not_disturb_a_run(flux, lora, tmp_path, monkeypatch):
    layers = own_shapes(MODELS["flux"].build(), transformer=r"to_q$|proj_out$|x_embedder$")
    flux.add("old", write(tmp_path / "old.safetensors", pairs(layers, seed=7)))
    with held(flux, flux.ask(lora), monkeypatch):
        flux.omni.remove_lora("p", "old")
        flux.add("new", write(tmp_path / "new.safetensors", pairs(layers, seed=8)))
        assert flux.listed()["a"].requests == len(lora)
    flux.check(flux.ask({"new": 1.0}))
    flux.omni.remove_lora("p", "new")


@pytest.mark.parametrize(
    ("name", "argument"), [("flux", "joint_attention_kwargs"), ("sd", "cross_attention_kwargs")]
)
def test_the_pipelines_own_scale_combines_as_in_stock_and_reaches_no_neighbour(
    name, argument, request
):
    stage, lora = request.getfixturevalue(name), {"a": 0.8, "words": 0.5}
    scales = (0.0, None, 0.5, 0.5, None)
    requests = [
        stage.ask(lora, **({} if scale is None else {argument: {"scale": scale}}))
        for scale in scales
    ]
    results = together(stage.omni, requests)
    off, whole, half, again, last = map(stage.made, results)
    for made, own in zip((off, whole, half), requests, strict=False):
        assert gap(made, stage.stock(own)) <= TOLERANCE
    assert gap(half, again) <= TOLERANCE and gap(whole, last) <= TOLERANCE
    assert gap(off, stage.stock(stage.ask({}))) <= TOLERANCE
    assert min(gap(off, half), gap(half, whole)) > VISIBLE
    assert [result.stats["p"].largest_batch for result in results] == [1, 2, 2, 2, 2]


def test_the_prompt_cache_serves_no_adapted_text_encoder_and_keeps_serving_others(sd):
    choices = [None, WORDS, {"words": 0.4}, A, WORDS, None]
    stats = sd.check(*(sd.ask(lora, 0) for lora in choices))
    hits = [each.counts.get("prompt_cache_hits", 0) for each in stats]
    assert hits[1:] == [0, 0, 2, 0, 2]


def test_each_request_gets_its_own_adapter_in_the_text_encoder(flux):
    choices = [None, WORDS, A, {"words": 0.4}, None]
    stats = flux.check(*(flux.ask(lora, 2 * i) for i, lora in enumerate(choices)))
    assert [each.largest_batch for each in stats] == [5] * 5


def test_previews_show_their_own_adapter_and_leave_the_picture_unchanged(flux):
    def streamed(lora):
        request = flux.ask(lora, preview_every=1)
        return request, flux.omni.stream(request.inputs, seed=request.seed, params=request.params)

    def read(events):
        *others, result = events
        return [each.images[0] for each in others if isinstance(each, Preview)], flux.made(result)

    (adapted, one), (plain, other) = streamed(A | WORDS), streamed({})
    with one as first, other as second:
        (previews, picture), (plain_previews, plain_picture) = read(first), read(second)
    with streamed(A | WORDS)[1] as events:
        alone, _ = read(events)
    assert len(previews) == 2 and gap(previews, alone) == 0
    assert gap(previews, plain_previews) > VISIBLE
    assert gap(picture, flux.stock(adapted)) <= TOLERANCE
    assert gap(plain_picture, flux.stock(plain)) <= TOLERANCE


def test_the_adapter_at_start_is_the_default_until_it_is_removed(files):
    with bench("flux", lora_path=str(files["a"]), lora_scale=0.5) as stage:
        first = stage.listed()["default"]
        assert first.pinned and first.loaded and first.unmatched_keys == []
        stage.add("b", files["b"])
        requests = [stage.ask(lora) for lora in (None, {"default": 0.5}, {}, B, {"default": 1.0})]
        stats = stage.check(*requests[1:])
        assert [each.largest_batch for each in stats] == [4] * 4
        unsaid, said = together(stage.omni, requests[:2])
        assert unsaid.stats["p"].largest_batch == 2
        assert gap(stage.made(unsaid), stage.stock(requests[1])) <= TOLERANCE
        assert gap(stage.made(unsaid), stage.made(said)) <= TOLERANCE
        stage.omni.remove_lora("p", "default")
        stage.check(requests[0])


def test_adapters_are_listed_and_pinned_and_the_last_to_go_leaves_no_peft_layer(files):
    with bench("flux", **UNBATCHED) as stage:
        plain = stage.ask(None, output_type="latent")
        before, latents = stage.state(), stage.paint(plain)
        for name, file in files.items():
            stage.add(name, file, pin=name == "a")
        assert torch.equal(stage.paint(plain), latents)
        stage.omni.pin_lora("p", "b")
        stage.omni.pin_lora("p", "a", False)
        listed = {n: (each.path, each.pinned, each.loaded) for n, each in stage.listed().items()}
        assert listed == {name: (str(file), name == "b", True) for name, file in files.items()}
        stage.omni.remove_lora("p", "a")
        stage.check(stage.ask(B | WORDS))
        stage.omni.remove_lora("p", "words")
        assert peft_layers(stage)
        stage.omni.remove_lora("p", "b")
        assert stage.listed() == {} and not peft_layers(stage) and stage.state() == before
        assert torch.equal(stage.paint(plain), latents)
        stage.add("words", files["words"])
        stage.add("a", files["b"])  # a name that has meant other weights
        stage.check(stage.ask(A | WORDS))


@pytest.mark.system
def test_a_step_cache_keeps_each_requests_own_adapter(tmp_path):
    def prepare(pipe):
        pipe.transformer.enable_cache(diffusers.FirstBlockCacheConfig(0.5))

    cache = {"type": "first_block", "threshold": 0.5}
    with stocked("flux", tmp_path, prepare, cache=cache) as stage:
        choices = [A, None, {"a": 0.5}, A]
        stats = stage.check(*(stage.ask(lora, 0, num_inference_steps=8) for lora in choices))
    assert all(each.counts["blocks_skipped"] for each in stats)
    assert [each.largest_batch for each in stats] == [2, 1, 1, 2]


@pytest.mark.system
def test_adapters_come_and_go_on_an_int8_transformer(tmp_path):
    quantization = pytest.importorskip("torchao.quantization")

    def prepare(pipe):
        config = quantization.Int8WeightOnlyConfig(set_inductor_config=False)
        pipe.transformer = type(pipe.transformer).from_pretrained(
            saved_model("flux").name,
            subfolder="transformer",
            quantization_config=diffusers.TorchAoConfig(config),
            dtype=torch.float32,
        )

    with stocked("flux", tmp_path, prepare, quantization={"transformer": "int8"}) as stage:
        assert all(each.unmatched_keys == [] for each in stage.listed().values())
        stage.check(stage.ask(A), stage.ask({"a": 0.4, "b": 1.0}), stage.ask(None))
        for name in stage.listed():
            stage.omni.remove_lora("p", name)
        assert not peft_layers(stage)
        stage.check(stage.ask(None))


@pytest.mark.system
@pytest.mark.timeout(900)
def test_compiled_blocks_follow_the_adapter_with_no_graph_for_each_scale(tmp_path, monkeypatch):
    """The claim is about tracing and guards. accelerate/test_speedups.py also generates code."""
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="aot_eager"))
    layers = own_shapes(MODELS["wan"].build(), transformer=r"attn1\.to_v$")
    graphs = torch._dynamo.utils.counters["stats"]
    with bench("wan", compile=True, **UNBATCHED) as stage:
        plain = graphs["unique_graphs"]
        stage.add("a", write(tmp_path / "a.safetensors", pairs(layers)))
        for lora in (A, {"a": 0.3}, None, A):
            stage.check(stage.ask(lora), within=2 * TOLERANCE)
        adapted = graphs["unique_graphs"]
        for scale in (0.5, 0.7):
            stage.check(stage.ask({"a": scale}), within=2 * TOLERANCE)
        stage.omni.remove_lora("p", "a")
        stage.check(stage.ask(None), within=2 * TOLERANCE)
        assert plain < adapted == graphs["unique_graphs"]


def offloading_on_the_cpu(monkeypatch, kind):
    """The engine refuses to offload from the CPU, so the option is slipped in behind it."""
    stock = engine.Speedups

    def speedups(options, *others):
        return stock(structs.replace(options, offload=kind, pin_memory=False), *others)

    monkeypatch.setattr(engine, "Speedups", speedups)


def fetched(model):
    """The ids of the parameters that diffusers' group hooks bring to the device."""
    registries = (x._diffusers_hook for x in model.modules() if hasattr(x, "_diffusers_hook"))
    hooks = filter(None, (each.get_hook("group_offloading") for each in registries))
    groups = [hook.group for hook in hooks]
    inner = (weight for group in groups for layer in group.modules for weight in layer.parameters())
    return {id(weight) for weight in (*inner, *(w for group in groups for w in group.parameters))}


@pytest.mark.system
@pytest.mark.parametrize("kind", ["model", "layerwise"])
def test_offload_outlasts_adapters_sleep_and_new_weights(kind, files, monkeypatch):
    def every_weight_is_fetched():
        model = stage.pipe.transformer
        assert fetched(model) == {id(weight) for weight in model.parameters() if kind != "model"}

    offloading_on_the_cpu(monkeypatch, kind)
    with bench("flux") as stage:
        through_every_change(stage, files, monkeypatch, every_weight_is_fetched, TOLERANCE)


def test_a_pipeline_without_a_loader_refuses_adapters(files):
    told = "no LoRA loader for DDPMPipeline"
    with bench("ddpm", **UNBATCHED) as stage:
        with pytest.raises(InvalidRequest, match=told):
            stage.add("a", files["a"])
        assert stage.listed() == {}
        stage.check(stage.ask(None))
    with pytest.raises(ConfigError, match=told), bench("ddpm", lora_path=str(files["a"])):
        pass


UNET = "unet.mid_block.attentions.0.transformer_blocks.0"
ENCODER = "text_encoder.encoder.layers.0"
# Layers that an adapter of the fixture has wrapped, and layers that none has.
FITTING = {f"{UNET}.attn1.to_q": (32, 32), "unet.time_embedding.linear_2": (64, 64)}
TEXT = {f"{ENCODER}.self_attn.q_proj": (32, 32), f"{ENCODER}.self_attn.out_proj": (32, 32)}


def saved(tensors, name="x.safetensors"):
    return lambda folder: write(folder / name, tensors)


def truncated(name):
    def make(folder):
        file = write(folder / name, pairs(FITTING))
        file.write_bytes(file.read_bytes()[:-200])
        return file

    return make


def two_files(folder):
    for name in ("x", "y"):
        write(folder / f"{name}.safetensors", pairs(FITTING))
    return folder


def without(tensors, end):
    return {key: tensor for key, tensor in tensors.items() if not key.endswith(end)}


BROKEN = {
    "no-such-layer": (saved(pairs({"unet.nowhere": (32, 32)})), r"no layer.*unet\.nowhere\.lora_A"),
    "no-such-model": (saved(pairs({"prior.to_q": (32, 32)})), r"no layer.*prior\.to_q\.lora_A"),
    "no-such-text-layer": (
        saved(pairs({"text_encoder.nowhere": (32, 32)})),
        r"no layer.*text_encoder\.nowhere\.lora_A",
    ),
    "no-such-text-layer-after-the-unet": (
        saved(pairs(FITTING | {"text_encoder.nowhere": (32, 32)})),
        r"no layer of the model: text_encoder\.nowhere\.lora_A",
    ),
    "no-tensors": (saved({}), "it has none"),
    "not-an-adapter": (saved({"weight": torch.ones(2, 2)}), "no layer of the model: weight"),
    "model-weights": (saved({"unet.conv_in.bias": torch.ones(16)}), "no layer.*conv_in.bias"),
    "not-a-dict": (saved([1, 2], "x.bin"), "in no format that StableDiffusionPipeline reads"),
    "truncated": (truncated("x.safetensors"), "is damaged"),
    "truncated-pickle": (truncated("x.bin"), "is damaged"),
    "wrong-shape": (
        saved(pairs(FITTING | {f"{UNET}.attn1.to_k": (32, 48)})),
        r"do not fit.*attn1\.to_k",
    ),
    "wrong-text-shape": (
        saved(pairs(FITTING | TEXT | {f"{ENCODER}.mlp.fc1": (8, 32)})),
        r"fc1.lora_B.weight is \[8, 4\], and its layer \[32, 32\]",
    ),
    "half-a-pair": (
        saved(without(pairs(FITTING), "to_q.lora_A.weight")),
        r"half of.*to_q\.lora_B",
    ),
    "half-a-text-pair": (
        saved(without(pairs(FITTING | TEXT), "q_proj.lora_A.weight")),
        r"half of.*q_proj\.lora_B",
    ),
    "only-first-halves": (saved(without(pairs(FITTING), "lora_B.weight")), r"half of.*lora_A"),
    "empty-folder": (lambda folder: folder, "expected one file of weights.*found none"),
    "two-files": (two_files, "found x.safetensors, y.safetensors"),
}


@pytest.mark.parametrize("case", BROKEN)
def test_a_broken_adapter_is_refused_with_the_reason_and_leaves_no_trace(sd, case, tmp_path):
    make, told = BROKEN[case]
    requests = [sd.ask(lora, num_inference_steps=1) for lora in (None, A | B | WORDS)]
    before, listed, pictures = sd.state(), sd.listed(), list(map(sd.paint, requests))
    with pytest.raises(InvalidRequest, match=f"(?s){told}") as refusal:
        sd.add("x", make(tmp_path))
    assert "omniadapter" not in str(refusal.value) and "omnistage-spool" not in str(refusal.value)
    assert sd.state() == before and sd.listed() == listed
    assert gap(list(map(sd.paint, requests)), pictures) == 0


def test_a_broken_replacement_leaves_the_old_adapter_in_place(sd, tmp_path):
    with pytest.raises(InvalidRequest, match="no layer"):
        sd.add("a", BROKEN["no-such-layer"][0](tmp_path), replace=True)
    sd.check(sd.ask(A))


def test_an_adapter_for_a_wider_flux_is_not_taken_for_one_that_widens_it(flux, tmp_path):
    layers = {
        "transformer.transformer_blocks.0.attn.to_q": (64, 64),
        "transformer.proj_out": (16, 64),
    }
    before = flux.state()
    with pytest.raises(InvalidRequest, match="its shapes do not fit"):
        flux.add("x", write(tmp_path / "x.safetensors", pairs(layers)))
    assert flux.state() == before
    flux.check(flux.ask(A))
