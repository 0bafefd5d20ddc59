"""The prompt cache, attention backends, compilation and offload, each beside step batching."""

import functools

import pytest
import torch
from diffusers.models import attention_dispatch
from transformers import T5EncoderModel

from omnistage import ConfigError
from omnistage.stages.types.diffusion_acceleration import selection
from omnistage.workers.diffusion import noise
from omnistage.workers.diffusion.accelerate import offload, pinning
from omnistage.workers.diffusion.pipeline import Pipeline
from omnistage.workers.diffusion.run import intercept
from omnistage.workers.diffusion.warmup.trial import choose_mode, shortened
from tests.families import FAMILIES, TOLERANCE, gap
from tests.support import PAINTER, together
from tests.support.diffusion import SMALL, Stock, ask, saved_family, serve

SCENES = [
    f"{sky} sky over {land}" for sky in ("dawn", "noon", "night") for land in ("sea", "forest")
]


@pytest.fixture(scope="module")
def stock():
    return Stock(PAINTER, SMALL)


def painter(**options):
    return serve(PAINTER, defaults=SMALL, rows_per_step=8, inline=True, **options)


def family_stage(name, **options):
    stage = {"defaults": FAMILIES[name].defaults, "rows_per_step": 8, "inline": True} | options
    return serve(saved_family(name), **stage)


def test_the_prompt_cache_spares_the_encoder_and_stays_within_its_bound(stock, monkeypatch):
    forward, encoded = T5EncoderModel.forward, []

    @functools.wraps(forward)
    def counting(*args, **kwargs):
        encoded.append(1)
        return forward(*args, **kwargs)

    monkeypatch.setattr(T5EncoderModel, "forward", counting)
    requests = [ask(SCENES[0], 0), ask(SCENES[1], 1), ask(SCENES[0], 2, n=2)]
    with painter(prompt_cache_memory="24KiB") as omni:
        encoded.clear()
        results = together(omni, requests)
        assert len(encoded) == 2
        counts = [result.stats["p"].counts["prompt_cache_hits"] for result in results]
        assert counts == [0, 0, 4] and results[2].stats["p"].largest_batch == 3
        for request, result in zip(requests, results, strict=True):
            stock.check(request, result)
        together(omni, [ask(scene, 0, num_inference_steps=1) for scene in SCENES])
        assert 12 * 1024 < omni.rpc("p", "prompt_cache_bytes")[0] <= 24 * 1024
        newest, oldest = together(omni, [ask(SCENES[-1], 0), ask(SCENES[0], 0)])
    assert newest.stats["p"].counts["prompt_cache_misses"] == 0
    assert oldest.stats["p"].counts["prompt_cache_hits"] == 0


@pytest.mark.system
@pytest.mark.parametrize("name", ["sdxl", "qwen-image", "z-image"])
def test_cached_prompts_give_the_stock_output_in_other_families(name):
    family = FAMILIES[name]
    requests = [family.request(i) for i in (0, 1, 0, 1)]
    with family_stage(name, prompt_cache_memory="16MB") as omni:
        results = together(omni, requests)
    pipe = family.build()
    for request, result in zip(requests, results, strict=True):
        assert gap(result["p"].images[0], family.stock(pipe, request)) <= TOLERANCE
    assert results[3].stats["p"].counts["prompt_cache_misses"] == 0


def test_a_selector_reads_as_users_type_it():
    for text in ("0-3,20", " 0 - 3 , 20, ", "20,0\u20133", [0, 1, 2, 3, 20]):
        assert [i for i in range(30) if i in selection("steps", text)] == [0, 1, 2, 3, 20]
    assert 7 in selection("steps", 7) and 0 not in selection("steps", "")


@pytest.fixture
def math_calls(monkeypatch):
    """The rows, queries and keys of each call to one backend."""
    backends = attention_dispatch._AttentionBackendRegistry._backends
    name, calls = attention_dispatch.AttentionBackendName._NATIVE_MATH, []
    stock = backends[name]

    def noting(query, key, **others):
        calls.append((len(query), query.shape[1], key.shape[1]))
        return stock(query, key, **others)

    monkeypatch.setitem(backends, name, noting)
    return calls


def test_a_backend_runs_at_all_but_the_exempted_steps_and_layers(math_calls, stock):
    attention = {"self": "native_math", "skip_steps": "0-2,5", "skip_layers": "0,4-5"}
    steps = (8, 12, 3)
    requests = [ask(SCENES[i], i, num_inference_steps=count) for i, count in enumerate(steps)]
    with painter(attention=attention) as omni:
        math_calls.clear()
        results = together(omni, requests)
    assert sum(rows for rows, *_ in math_calls) == 3 * (4 + 8 + 0)
    assert max(rows for rows, *_ in math_calls) == 2
    for request, result in zip(requests, results, strict=True):
        stock.check(request, result)


@pytest.mark.parametrize("role", ["self", "cross"])
@pytest.mark.parametrize(
    "name", ["sd", *(pytest.param(name, marks=pytest.mark.system) for name in ("wan", "ltx"))]
)
def test_a_backend_reaches_only_its_role_in_old_and_new_processors(name, role, math_calls):
    family = FAMILIES[name]
    # These sizes make more tokens than a text's 16, which tells the two roles apart.
    requests = [family.request(i, height=32, width=32, num_inference_steps=2 + i) for i in (1, 2)]
    pipe = family.build()
    with family_stage(name, attention={role: "native_math"}) as omni:
        math_calls.clear()
        results = together(omni, requests)
    assert math_calls and all((keys == 16) == (role == "cross") for *_, keys in math_calls)
    for request, result in zip(requests, results, strict=True):
        (made,) = getattr(result["p"], family.output)
        assert gap(made, family.stock(pipe, request)) <= TOLERANCE
        assert result.stats["p"].largest_batch == 2


@pytest.mark.parametrize(
    ("name", "options", "told"),
    [
        ("flux", {"attention": {"cross": "native"}}, "no softmax cross-attention layer"),
        ("sana", {"attention": {"self": "native"}}, "no softmax self-attention layer"),
        ("flux", {"attention": {"self": "native", "skip_layers": "0-99"}}, "exempts all"),
        ("flux", {"attention": {"self": "native", "skip_layers": 99}}, "99 is beyond the last"),
        ("flux", {"attention": {"self": "sagee"}}, "did you mean 'sage'"),
        ("flux", {"attention": {"self": "sage"}}, "sage does not run on cpu"),
        ("flux", {"attention": {"self": "native_cudnn"}}, "native_cudnn does not run on cpu"),
        ("flux", {"offload": "model"}, "offload: needs an accelerator"),
        ("ddpm", {"prompt_cache_memory": "1MB"}, "has no text encoder"),
    ],
)
def test_an_option_that_cannot_work_here_is_refused_at_start(name, options, told):
    with pytest.raises(ConfigError, match=told):
        family_stage(name, **options).start()


def graphs():
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]


@pytest.mark.system  # needs a C++ compiler
@pytest.mark.timeout(900)
def test_compiled_blocks_serve_every_batch_size_with_the_warm_ups_graphs(device):
    family, before = FAMILIES["wan"], graphs()
    cache = {"type": "db", "threshold": 1e-9}  # it splits each block's rows, and never skips
    with family_stage("wan", compile=True, cache=cache, device=device) as omni:
        warm = graphs()
        for count in (1, 2, 3, 5, 7):
            requests = [family.request(i, num_inference_steps=12) for i in range(count)]
            results = together(omni, requests)
            assert max(result.stats["p"].largest_batch for result in results) == count
        assert before < warm == graphs()
    expected = family.stock(family.build().to(device), requests[-1])
    assert gap(results[-1]["p"].video[0], expected) <= 2 * TOLERANCE


@pytest.mark.parametrize(
    ("name", "whole", "compiled"),
    [
        ("flux", False, {"FluxTransformerBlock", "FluxSingleTransformerBlock"}),
        ("sd", False, {"BasicTransformerBlock"}),
        ("ddpm", False, {"UNet2DModel"}),
        ("flux", "whole", {"FluxTransformer2DModel"}),
    ],
)
def test_compile_takes_the_blocks_where_there_are_any(name, whole, compiled, monkeypatch):
    def noting(forward, recompile_limit):
        assert recompile_limit > torch._dynamo.config.recompile_limit
        seen.add(type(forward.__self__).__name__)
        return forward

    seen = set()
    monkeypatch.setattr(torch, "compile", noting)
    with family_stage(name, compile=whole or True, max_batch_size=1, rows_per_step=None):
        assert seen == compiled


@pytest.mark.parametrize("layered", [False, True])
@torch.no_grad()
def test_offloaded_components_displace_one_another_while_runs_overlap(layered, monkeypatch):
    """With the CPU standing in for the device, so only the comings and goings show."""
    present, company = set(), set()
    family = FAMILIES["sd-controlnet"]
    pipeline = Pipeline(family.build(), torch.device("cpu"))
    names = {module: name for name, module in pipeline.components.items()}
    arrive, leave = offload._ComponentHook.onload, offload._ComponentHook.offload

    def arriving(self):
        arrive(self)
        present.add(names[self.module])
        company.add(tuple(sorted(present)))

    def leaving(self):
        leave(self)
        present.discard(names[self.module])

    monkeypatch.setattr(offload._ComponentHook, "onload", arriving)
    monkeypatch.setattr(offload._ComponentHook, "offload", leaving)
    offload.Offload(pipeline, layerwise=layered, pin=False)
    pipeline.components["unet"].conv_in.register_forward_pre_hook(
        lambda *_: company.add((*sorted(present), "step"))
    )
    intercept(pipeline)
    pipeline.settle()
    assert choose_mode(pipeline, *shortened(pipeline, family.request(0).inputs)).mode == "merged"
    whole = {("controlnet",), ("controlnet", "unet"), ("controlnet", "unet", "step")}
    # After another run's text encoder, a run's UNet may be back before any ControlNet.
    company -= {("unet",), ("unet", "step")}
    assert company == {("text_encoder",), ("vae",)} | ({("step",)} if layered else whole)


def test_pinned_weights_take_about_their_own_size():
    def allocate(size):
        sizes.append(2 ** (size - 1).bit_length())  # as torch rounds a pinned allocation
        return torch.empty(size, dtype=torch.uint8)

    sizes = []
    model = torch.nn.Sequential(*(torch.nn.Linear(130, 130 + i % 3) for i in range(60))).half()
    model[1].weight = model[0].weight
    before = {name: weight.clone() for name, weight in model.state_dict().items()}
    pinning.pin(model.parameters(), allocate)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    storages = {weight.untyped_storage().data_ptr() for weight in model.parameters()}
    assert len(storages) == len(sizes) and model[1].weight is model[0].weight
    assert sum(sizes) < 1.1 * sum(weight.nbytes for weight in model.parameters())


def test_offload_refuses_weights_of_bitsandbytes():
    bitsandbytes = pytest.importorskip("bitsandbytes")
    pipe = FAMILIES["sd"].build()
    pipe.text_encoder.extra = bitsandbytes.nn.Linear4bit(8, 8)
    with pytest.raises(ConfigError, match=r"offload: cannot move the scales .* text_encoder"):
        offload.Offload(Pipeline(pipe, torch.device("cpu")), layerwise=False, pin=False)


def test_a_cpu_generator_draws_noise_for_another_device(monkeypatch):
    for name in ("rand", "randn", "randint"):
        monkeypatch.setattr(torch, name, getattr(torch, name))
    noise.allow_cpu_generators.__wrapped__()
    own, reference = (torch.Generator().manual_seed(0) for _ in range(2))
    assert torch.randn((2, 3), generator=own, device="meta").is_meta
    torch.randn((2, 3), generator=reference)
    assert torch.equal(own.get_state(), reference.get_state())  # On meta, stock draws nothing.
