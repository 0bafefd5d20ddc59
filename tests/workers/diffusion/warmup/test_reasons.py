"""`health()` names what keeps requests from sharing steps, and an error does not end merging."""

import functools

import pytest
import torch
from diffusers import FluxTransformer2DModel

from omnistage import ConfigError
from tests.families import FAMILIES, TOLERANCE, gap
from tests.support import together
from tests.support.diffusion import ask, saved_family, serve

pytestmark = pytest.mark.usefixtures("no_coder_trial")
FLUX = FAMILIES["flux"]
DEFAULTS = {"height": 16, "width": 16, "max_sequence_length": 8, "num_inference_steps": 6}


def flux(**options):
    return serve(saved_family("flux"), defaults=DEFAULTS, rows_per_step=8, inline=True, **options)


def in_merged_forwards(monkeypatch, change):
    stock = FluxTransformer2DModel.forward

    @functools.wraps(stock)
    def forward(self, **arguments):
        return stock(
            self, **change(arguments) if len(arguments["hidden_states"]) > 1 else arguments
        )

    monkeypatch.setattr(FluxTransformer2DModel, "forward", forward)


def largest_batches(omni, requests):
    return [result.stats["p"].largest_batch for result in together(omni, requests)]


@pytest.mark.parametrize(
    ("error", "reason"),
    [(torch.OutOfMemoryError(), "ran out of memory"), (OSError("busy"), "raises OSError('busy')")],
)
def test_an_error_in_the_trial_is_named_and_the_trial_is_made_again(monkeypatch, error, reason):
    def failing(arguments):
        if failures:
            raise error
        return arguments

    failures = [error]
    in_merged_forwards(monkeypatch, failing)
    with flux() as omni:
        (replica,) = omni.health()["p"]
        assert replica.mode == "interleaved" and reason in replica.reason
        failures.clear()
        assert largest_batches(omni, [ask("sea", 0), ask("dawn", 1)]) == [2, 2]
        assert omni.health()["p"][0].mode == "merged"


@pytest.mark.parametrize("error", [torch.OutOfMemoryError(), OSError("busy")])
def test_one_passing_error_changes_nothing(monkeypatch, error):
    def failing(arguments):
        if failures:
            raise failures.pop()
        return arguments

    failures = [error]
    in_merged_forwards(monkeypatch, failing)
    with flux() as omni:
        assert omni.health()["p"][0].reason == "merged runs equal solo runs; up to 8 rows a step"
    assert not failures


def test_a_stage_whose_prompts_cannot_merge_says_so_and_still_merges_equal_ones(monkeypatch):
    name = "encoder_hidden_states"
    in_merged_forwards(monkeypatch, lambda given: given | {name: given[name].flip(0)})
    with flux() as omni:
        (replica,) = omni.health()["p"]
        assert largest_batches(omni, [ask("sea", 0), ask("dawn", 1), ask("sea", 2)]) == [2, 1, 2]
    assert replica.mode == "interleaved" and f"only if they have equal `{name}`" in replica.reason


def test_what_a_real_batch_shows_is_added_to_the_reason(monkeypatch):
    in_merged_forwards(monkeypatch, lambda given: given | {"guidance": given["guidance"].flip(0)})
    requests = [ask("sea", seed, guidance_scale=scale) for seed, scale in enumerate((2.0, 5.0))]
    with flux(warmup={"prompt": "sea", "guidance_scale": 1.0}) as omni:
        assert "guidance" not in omni.health()["p"][0].reason
        results = together(omni, requests)
        assert (
            "the transformer merges only calls with equal `guidance`"
            in omni.health()["p"][0].reason
        )
    for request, result in zip(requests, results, strict=True):
        given = (
            DEFAULTS
            | request.params["p"]
            | {"generator": torch.Generator().manual_seed(request.seed)}
        )
        assert gap(result["p"].images[0], FLUX.build()("sea", **given).images[0]) <= TOLERANCE


def test_requests_that_bring_embeddings_merge_without_an_example():
    def request(seed):
        torch.manual_seed(seed)
        return ask(
            {"prompt_embeds": torch.randn(1, 8, 32), "pooled_prompt_embeds": torch.randn(1, 32)},
            seed,
        )

    absent = dict.fromkeys(["text_encoder", "text_encoder_2", "tokenizer", "tokenizer_2"])
    with flux(components=absent) as omni:
        assert largest_batches(omni, [*map(request, range(3))]) == [3, 3, 3]


def test_running_out_of_memory_on_the_example_gives_the_sizes(monkeypatch):
    @functools.wraps(FluxTransformer2DModel.forward)
    def forward(self, **arguments):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(FluxTransformer2DModel, "forward", forward)
    with pytest.raises(ConfigError, match=r"transformer \d\.\d MiB.* too little for the warm-up"):
        flux(warmup="sea").start()
