"""Step caches inside merged forwards. Expected pictures come from the stock pipeline, with
diffusers' own cache or with a plain one-request version of ours."""

import functools

import diffusers
import numpy as np
import pytest
import torch
from diffusers.models.transformers.transformer_flux import FluxSingleTransformerBlock

from omnistage import ConfigError, Orchestrator
from tests.families import FAMILIES, TOLERANCE, gap
from tests.support import PAINTER, distance, together
from tests.support.diffusion import SMALL, Stock, ask, saved_family, serve

pytestmark = pytest.mark.usefixtures("no_coder_trial")
BLOCKS = 6
RATIOS = [1.0, 1.2, 1.05, 1.02, 1.01, 1.0, 0.99, 0.98, 0.95, 0.8]
REQUESTS = [
    ask("dawn sky over sea", 1, num_inference_steps=12),
    ask("night sky over forest", 2, num_inference_steps=9),
    ask("noon sky over desert", 3, num_inference_steps=10, negative_prompt="", true_cfg_scale=2.0),
]


def cached(cache, **options):
    return serve(
        PAINTER, defaults=SMALL, inline=True, cache=cache, **{"rows_per_step": 4} | options
    )


def check(omni, prepare, requests=REQUESTS):
    """`prepare` puts a cache on a stock transformer, for a number of steps."""
    results = together(omni, requests)
    for request, result in zip(requests, results, strict=True):
        stock = Stock(PAINTER, SMALL)
        prepare(stock.pipe.transformer, request.params["p"]["num_inference_steps"])
        stock.check(request, result)
        assert result.stats["p"].counts["blocks_skipped"] > 0
    return results


def first_block(model, _):
    model.enable_cache(diffusers.FirstBlockCacheConfig(0.2))


def mag(model, steps, ratios=RATIOS):
    config = diffusers.MagCacheConfig(0.3, 2, mag_ratios=ratios, num_inference_steps=steps)
    model.enable_cache(config)


def taylorseer(model, _, **options):
    config = diffusers.TaylorSeerCacheConfig(3, taylor_factors_dtype=torch.float32, **options)
    model.enable_cache(config)


def tea(model, steps):
    """With the signal computed as TeaCache's authors do for Flux."""
    head, *rest = *model.transformer_blocks, *model.single_transformer_blocks
    states, now = {}, {}

    def decide(_, __, given):
        state = states.setdefault(given["encoder_hidden_states"].sum().item(), {"step": -1})
        signal = head.norm1(given["hidden_states"], emb=given["temb"])[0]
        state["step"] += 1
        if inside := 0 < state["step"] < steps - 1:
            change = float((signal - state["signal"]).abs().mean() / state["signal"].abs().mean())
            state["sum"] += 2 * change**2 + 0.5 * change
        state |= {"signal": signal, "skip": inside and state["sum"] < 0.25}
        state["sum"] = state["sum"] if state["skip"] else 0
        now["state"] = state

    def note(_, __, output):
        now["head"] = output

    def replace(_, __, output):
        state = now["state"]
        if not state["skip"]:
            state["added"] = [new - old for new, old in zip(output, now["head"], strict=True)]
        return tuple(old + more for old, more in zip(now["head"], state["added"], strict=True))

    head.register_forward_pre_hook(decide, with_kwargs=True)
    head.register_forward_hook(note)
    rest[-1].register_forward_hook(replace)


MAG = {"type": "mag", "threshold": 0.3, "max_skip_steps": 2}
CACHES = {
    "first_block": ({"type": "first_block", "threshold": 0.2}, first_block),
    "mag": (MAG | {"mag_ratios": RATIOS}, mag),
    "taylorseer": ({"type": "taylorseer", "cache_interval": 3}, taylorseer),
    "taylorseer-lite": (
        {"type": "taylorseer", "cache_interval": 3, "use_lite_mode": True, "max_order": 2},
        functools.partial(taylorseer, use_lite_mode=True, max_order=2),
    ),
    "tea": ({"type": "tea", "rel_l1_thresh": 0.25, "coefficients": [2, 0.5, 0]}, tea),
    # With one front block and no warm-up, DBCache is the first-block cache.
    "db": ({"type": "db", "threshold": 0.2, "warmup_steps": 0}, first_block),
}


@pytest.mark.parametrize(
    "name", ["mag", *(pytest.param(n, marks=pytest.mark.system) for n in CACHES if n != "mag")]
)
def test_a_cache_equals_its_stock_version_while_requests_share_forwards(name):
    options, prepare = CACHES[name]
    with cached(options) as omni:
        assert omni.health()["p"][0].mode == "merged"
        results = check(omni, prepare)
        check(omni, prepare, REQUESTS[1:2])
    assert [result.stats["p"].largest_batch for result in results] == [3, 3, 3]
    plain = Stock(PAINTER, SMALL).pipe(
        "dawn sky over sea", **SMALL | REQUESTS[0].params["p"], generator=torch.manual_seed(1)
    )
    assert distance(results[0]["p"].images[0], plain.images[0]) > 1


@pytest.mark.system
def test_mag_cache_calibrates_as_diffusers_does(capsys):
    stock = Stock(PAINTER, SMALL)
    config = diffusers.MagCacheConfig(calibrate=True, num_inference_steps=12)
    stock.pipe.transformer.enable_cache(config)
    example = {"prompt": "noon sky over sea", "num_inference_steps": 12}
    stock.pipe(**SMALL | example, generator=torch.Generator().manual_seed(0))
    printed = capsys.readouterr().out.partition("...):")[2].strip(" \n[]").split(",")
    with cached(MAG, warmup=example) as omni:
        (ratios,) = omni.rpc("p", "mag_ratios")
        np.testing.assert_allclose(ratios, [float(each) for each in printed], atol=1e-4)
        check(omni, functools.partial(mag, ratios=ratios))


@pytest.fixture
def block_rows(monkeypatch):
    """The rows of each call that reaches a late block; `fail` may raise in it."""
    stock, rows = FluxSingleTransformerBlock.forward, []

    @functools.wraps(stock)
    def forward(self, hidden_states, **arguments):
        rows.append(len(hidden_states))
        forward.fail(rows)
        return stock(self, hidden_states, **arguments)

    forward.fail, forward.rows = lambda rows: None, rows
    monkeypatch.setattr(FluxSingleTransformerBlock, "forward", forward)
    return forward


@pytest.mark.parametrize(
    ("options", "skipped_steps"),
    [
        ({"warmup_steps": 4}, 8),
        ({"warmup_steps": 0, "compute_steps": "0-2, 5,9-99"}, 5),
        ({"warmup_steps": 2, "max_cached_steps": 3}, 3),
        ({"warmup_steps": 3, "max_continuous_cached_steps": 2}, 6),
    ],
)
def test_db_cache_skips_just_the_blocks_and_steps_it_is_told_to(block_rows, options, skipped_steps):
    always = {"type": "db", "threshold": float("inf"), "front_blocks": 2, "back_blocks": 1}
    with cached(always | options, step_execution=False, rows_per_step=None) as omni:
        block_rows.rows.clear()
        result = omni.generate("noon sky over sea", params={"p": {"num_inference_steps": 12}})
    skipped = 3 * skipped_steps
    counts = {"blocks_run": 12 * BLOCKS - skipped, "blocks_skipped": skipped}
    assert result.stats["p"].counts == counts
    assert sum(block_rows.rows) == 12 * 4 - skipped


@pytest.mark.system
@pytest.mark.parametrize("name", ["mag", "taylorseer"])
def test_a_forward_that_fails_half_way_leaves_every_cache_as_it_was(block_rows, name):
    def fail(rows):
        if rows[-1] > 1 and len(rows) % 7 == 0:
            failures.append(rows[-1])
            raise RuntimeError("a passing fault")

    failures = []
    options, prepare = CACHES[name]
    with cached(options) as omni:
        block_rows.fail = fail
        check(omni, prepare)
    assert failures


TRANSFORMERS = [
    "sd3",
    "flux-kontext",
    "qwen-image",
    "pixart",
    "sana",
    "z-image",
    "wan-two",
    "ltx",
    "cogvideox",
    "stable-audio",
]
EAGER = [
    {"type": "first_block", "threshold": 5},
    {"type": "mag", "threshold": 5},
    {"type": "taylorseer", "cache_interval": 2, "disable_cache_before_step": 1},
    {"type": "tea", "rel_l1_thresh": 5},
    {"type": "db", "threshold": 5, "warmup_steps": 2, "max_continuous_cached_steps": 2},
]
UNET = EAGER[2] | {"cache_identifiers": [r"mid_block", r"mid_block\.resnets\.0"]}


@pytest.mark.system
@pytest.mark.parametrize(
    ("name", "cache"),
    [
        *((name, cache) for name in TRANSFORMERS for cache in EAGER),
        ("sd-controlnet", UNET),
        ("sdxl", EAGER[2]),
    ],
    ids=lambda value: value if isinstance(value, str) else value["type"],
)
def test_in_other_families_a_cached_request_is_the_same_alone_and_batched(name, cache):
    family = FAMILIES[name]
    requests = [family.request(i, num_inference_steps=n) for i, n in ((0, 4), (1, 5), (4, 6))]
    defaults = family.defaults | {"num_inference_steps": 6}  # MagCache calibrates on as many.
    with serve(
        saved_family(name), defaults=defaults, rows_per_step=8, inline=True, cache=cache
    ) as omni:
        alone = [together(omni, [request])[0] for request in requests]
        batched = together(omni, requests)
    for one, other in zip(alone, batched, strict=True):
        made = (getattr(result["p"], family.output)[0] for result in (one, other))
        assert gap(*made) <= TOLERANCE
        assert one.stats["p"].counts == other.stats["p"].counts
        assert one.stats["p"].counts["blocks_skipped"] > 0
    assert max(result.stats["p"].largest_batch for result in batched) > 1


@pytest.mark.parametrize(
    ("name", "cache", "told"),
    [
        ("sd", "first_block", "UNet2DConditionModel has none"),
        ("ddpm", "taylorseer", "patterns match no module"),
        ("flux", {"type": "taylorseer", "cache_identifiers": ["atn"]}, "'atn' matches no module"),
        ("flux", {"type": "db", "front_blocks": 2, "back_blocks": 9}, "leave none of"),
    ],
)
def test_a_cache_that_would_do_nothing_is_refused_at_start(name, cache, told):
    with pytest.raises(ConfigError, match=told):
        serve(saved_family(name), inline=True, cache=cache).start()


@pytest.mark.parametrize(
    ("options", "told"),
    [
        ({"cache": "teacache"}, "cache: unknown cache 'teacache'"),
        ({"cache": {"type": "firstblock"}}, "cache.type: .*did you mean 'first_block'"),
        ({"cache": {"threshold": 1}}, "cache.type: one of"),
        ({"cache": {"type": "tea", "rel_l1_tresh": 1}}, "did you mean 'rel_l1_thresh'"),
        ({"cache": {"type": "tea", "rel_l1_thresh": 0}}, "cache.rel_l1_thresh: expected `float` >"),
        ({"cache": {"type": "db", "compute_steps": "9-3"}}, "compute_steps: '9-3' is no number"),
        ({"cache": {"type": "taylorseer", "cache_identifiers": ["("]}}, "cache_identifiers: '\\('"),
        ({"cache": "db", "compile": "whole"}, "compile: `whole` leaves no room"),
        ({"attention": {"skip_steps": 3}}, "attention: has no effect"),
        ({"attention": {"self": "native", "skip_step": 3}}, "did you mean 'skip_steps'"),
        ({"compile": "on"}, "valid: false, true, whole"),
        ({"offload": "layer"}, "did you mean 'layerwise'"),
        ({"pin_memory": False}, "pin_memory: has no effect"),
        ({"prompt_cache_memory": "lots"}, "is not a size"),
    ],
)
def test_a_wrong_option_is_refused_before_any_model_loads(options, told):
    with pytest.raises(ConfigError, match=told):
        Orchestrator({"stages": {"p": {"type": "diffusion", "model": str(PAINTER), **options}}})
