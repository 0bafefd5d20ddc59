"""Models after a crash or a shortage of memory. Inline stages let a test put the fault in place."""

import contextlib
import functools
import itertools
import os
import random
import signal

import psutil
import pytest
import torch
import transformers
from diffusers import AutoencoderKL, FluxPipeline, FluxTransformer2DModel, StableDiffusionPipeline
from transformers import AutoTokenizer

from omnistage import Aborted, OmniError, Progress, StageError, SyncOrchestrator, TextDelta
from omnistage.workers.model.packed.cache import Layer
from omnistage.workers.text.runners.packed import PackedRunner
from tests.support import PAINTER, SMOL, diffusion, distance, function, pids, text, together
from tests.support.diffusion import SMALL
from tests.support.text import PROMPTS, answers, ask, save_tiny, streamed


def run_out_of_memory():
    torch.empty(2**60, dtype=torch.uint8)


@pytest.fixture
def before(monkeypatch):
    """Has a hook see each call of a method first. Patched before the stage loads; set any time."""
    hooks = {}

    def patch(owner, name):
        stock = getattr(owner, name)

        @functools.wraps(stock)
        def hooked(self, *args, **kwargs):
            if hook := hooks.get(name):
                hook(*args, **kwargs)
            return stock(self, *args, **kwargs)

        monkeypatch.setattr(owner, name, hooked)
        return hooks

    return patch


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return save_tiny("Qwen3", tmp_path_factory.mktemp("qwen"))


@pytest.fixture(scope="module")
def stock():
    return diffusion.Stock(PAINTER, SMALL)


@pytest.mark.parametrize("name", ["Qwen3", "Mamba"])
def test_text_goes_on_from_the_tokens_that_were_sent_with_the_same_draws(name, tmp_path, before):
    hooks = before(getattr(transformers, f"{name}ForCausalLM"), "forward")
    sampled = {"temperature": 1.5, "top_k": 0, "frequency_penalty": 1}
    choices = [" ".join(words) for words in itertools.product(["red", "green"], repeat=7)]
    with text.serve(
        save_tiny(name, tmp_path), device="cpu", inline=True, prefix_reuse=False, cuda_graphs=False
    ) as omni:
        for request in (
            ask("Hi", 1, max_tokens=20, **sampled),
            ask("Hi", 2, choices=choices, **sampled),
        ):
            _, calm = streamed(omni, request)
            lengths = []

            def crash_at_the_fifth(input_ids, lengths=lengths, **_):
                lengths.append(input_ids.shape[1])
                if len(lengths) == 5:
                    raise SystemExit

            hooks["forward"] = crash_at_the_fifth
            deltas, output = streamed(omni, request)
            del hooks["forward"]
            assert (output.token_ids, "".join(deltas)) == (calm.token_ids, calm.text)
            # The last forwards: the prompt with four tokens, and then one for each of the rest.
            rest = len(calm.token_ids) - 5
            assert lengths[-rest - 1 :] == [5] + [1] * rest
        assert omni.health()["w"][0].restarts == 2


@pytest.mark.system
def test_a_killed_writer_and_a_killed_painter_finish_with_the_same_text_and_picture():
    stages = {
        "w": {"type": "text", "model": SMOL, "defaults": {"max_tokens": 40, "temperature": 1}},
        "p": {
            "type": "diffusion",
            "model": str(PAINTER),
            "inputs": {"prompt": "w.text"},
            "defaults": SMALL | {"num_inference_steps": 150},
        },
    }
    with SyncOrchestrator({"stages": stages}) as omni:
        calm, deltas, steps = omni.generate("Tell a long story about the sea."), [], []
        with omni.stream("Tell a long story about the sea.", seed=calm.seed) as events:
            for event in events:
                if isinstance(event, TextDelta | Progress):
                    seen = deltas if event.stage == "w" else steps
                    seen.append(event.text if event.stage == "w" else event.step)
                    if len(seen) == 3:
                        os.kill(pids(omni, event.stage)[0], signal.SIGKILL)
        assert [replicas[0].restarts for replicas in omni.health().values()] == [1, 1]
    assert "".join(deltas) == event["w"].text == calm["w"].text and steps == list(range(1, 151))
    assert distance(event["p"].images[0], calm["p"].images[0]) <= 1


@pytest.mark.parametrize("where", ["decode", "cache"])
def test_a_text_stage_that_runs_out_of_memory_goes_on(qwen, before, where):
    before(transformers.Qwen3ForCausalLM, "forward")
    hooks, stock, shortages = before(Layer, "resize"), text.Stock(qwen), []

    def in_decode(input_ids, position_ids=None, **_):
        if position_ids is not None and position_ids.min() > 2 and input_ids.shape[1] > 2:
            shortages.append(input_ids.shape[1])
            run_out_of_memory()

    def in_cache(slots):
        if slots > 300 or (slots > 40 and not shortages):
            shortages.append(slots)
            run_out_of_memory()

    expected = [stock.greedy(prompt, 12) for prompt in PROMPTS[:4]]
    requests = [ask(prompt, max_tokens=12) for prompt in PROMPTS[:4]]
    with text.serve(qwen, device="cpu", inline=True, prefix_reuse=False, cuda_graphs=False) as omni:
        hooks.update({"forward": in_decode} if where == "decode" else {"resize": in_cache})
        assert [output.token_ids for output in answers(omni, *requests)] == expected
        assert len(shortages) == 1
        if where == "cache":
            first, large, *rest = answers(
                omni, requests[0], ask("Hi there. " * 120, max_tokens=2), *requests[1:]
            )
            assert isinstance(large, StageError) and "can't allocate memory" in str(large)
            assert [output.token_ids for output in (first, *rest)] == expected


def test_a_nan_late_in_a_long_prompt_does_not_keep_its_neighbours_starting_over(tmp_path):
    (token,) = AutoTokenizer.from_pretrained(SMOL)(" poison").input_ids

    def poison(model):
        model.get_input_embeddings().weight.data[token] = float("nan")

    model, long = save_tiny("Qwen3", tmp_path, poison), " sea sky" * 520
    with text.serve(model, device="cpu", inline=True, prefix_reuse=False) as omni:
        prompts = [f"a{long}", f"b{long} poison"]
        good, bad = answers(omni, *(ask(prompt, max_tokens=30) for prompt in prompts))
    assert "NaN or infinity" in str(bad) and good.token_ids == text.Stock(model).greedy(
        prompts[0], 30
    )


def test_a_writer_that_runs_out_of_tokens_while_reasoning_gives_way_to_the_fallback(qwen):
    stages = {
        "w": {"type": "text", "model": qwen, "device": "cpu", "inline": True, "optional": True},
        "f": function("echo", inputs={"prompt": ["w.text", "request.prompt"]}),
    }
    with SyncOrchestrator({"stages": stages}) as omni:
        result = omni.generate("So <think>", params={"w": {"raw": True, "max_tokens": 3}})
    assert result["f"].value == "So <think>" and "still reasoning" in result.warnings[0]


def pictures(count, **params):
    return [diffusion.ask("dawn sky over sea", seed, **params) for seed in range(count)]


def painter():
    return diffusion.serve(PAINTER, defaults=SMALL, rows_per_step=8, inline=True)


def test_out_of_memory_at_step_3_halves_the_batch(stock, before):
    hooks, rows = before(FluxTransformer2DModel, "forward"), []

    def forward(hidden_states, **_):
        rows.append(len(hidden_states))
        if len(rows) >= 3 and rows[-1] > 2:
            run_out_of_memory()

    with painter() as omni:
        hooks["forward"] = forward
        results = together(omni, pictures(4))
        del hooks["forward"]
    assert rows == [4, 4, 4, 2, 2, 2, 2]
    for request, result in zip(pictures(4), results, strict=True):
        stock.check(request, result)


def test_out_of_memory_in_decode_is_tried_again_and_a_request_too_large_fails_alone(stock, before):
    hooks, calls = before(AutoencoderKL, "decode"), itertools.count()

    def decode(latents, **_):
        if next(calls) == 0 or latents.shape[-1] > latents.shape[-2]:
            run_out_of_memory()

    with painter() as omni:
        hooks["decode"] = decode
        with omni.stream("noon sky over sea", seed=9, params={"p": {"n": 2}}) as events:
            assert stock.check_together(omni, pictures(3))
            *progress, _, result = events
        assert [event.step for event in progress] == [1, 2, 3, 4]
        stock.check(diffusion.ask("noon sky over sea", 9, n=2), result)
        large, fine = together(omni, [*pictures(1, width=128), *pictures(1)])
        assert isinstance(large, StageError) and "can't allocate memory" in str(large)
        stock.check(pictures(1)[0], fine)
        assert stock.check_together(omni, pictures(1)) == [1]


def test_cancelling_one_of_four_in_a_batch_leaves_the_rest_as_they_were(stock):
    requests = pictures(4, num_inference_steps=40)
    with painter() as omni, contextlib.ExitStack() as stack:
        streams = [
            stack.enter_context(
                omni.stream(r.inputs, seed=r.seed, params=r.params, request_id=str(n))
            )
            for n, r in enumerate([*requests[:3], *pictures(1, num_inference_steps=5000)])
        ]
        next(streams[3])
        assert omni.abort("3") and not omni.abort("3")
        with pytest.raises(Aborted):
            list(streams[3])
        results = [list(events)[-1] for events in streams[:3]]
    assert max(result.stats["p"].largest_batch for result in results) == 4
    for request, result in zip(requests, results, strict=False):
        stock.check(request, result)


def test_nested_images_all_arrive(monkeypatch):
    call = FluxPipeline.__call__

    @functools.wraps(call)
    def layered(self, **arguments):
        output = call(self, **arguments)
        output.images = [[output.images[0].rotate(90 * turn) for turn in range(4)]]
        return output

    monkeypatch.setattr(FluxPipeline, "__call__", layered)
    with painter() as omni:
        output = omni.generate("dawn sky over sea", seed=5)["p"]
    assert len({image.tobytes() for image in output.images}) == 4 and output.seeds == [5] * 4


def test_a_truncation_is_a_warning_even_where_the_pipeline_says_nothing(tmp_path):
    model = diffusion.save_unet_pipeline(StableDiffusionPipeline, tmp_path)
    tokenizer = AutoTokenizer.from_pretrained(model / "tokenizer")
    fitting = "sea " * (tokenizer.model_max_length - len(tokenizer("").input_ids))
    with diffusion.serve(model, defaults={"num_inference_steps": 2}, inline=True) as omni:
        fits, over = (
            omni.generate({"prompt": "sky", "negative_prompt": negative}).warnings
            for negative in (fitting, f"{fitting} forest")
        )
    assert fits == [] and f"truncated to {tokenizer.model_max_length}" in over[0]


@pytest.mark.system
@pytest.mark.real_processes
def test_memory_levels_off_over_500_image_sizes():
    """If the stage does not trim its heap, the last hundred sizes take 11% more."""
    sizes = list(itertools.product(range(8, 8 * 24, 8), repeat=2))
    random.Random(0).shuffle(sizes)
    resident = []
    with diffusion.serve(PAINTER, defaults=SMALL | {"num_inference_steps": 1}) as omni:
        stage = psutil.Process(pids(omni, "p")[0])
        for height, width in sizes[:500]:
            omni.generate("sea", params={"p": {"height": height, "width": width}})
            resident.append(stage.memory_info().rss)
    assert max(resident[400:]) < 1.05 * max(resident[:200])


def test_running_out_of_memory_in_the_trial_does_not_pick_a_slower_mode(qwen, before):
    before(PackedRunner, "forward")["forward"] = lambda *_: run_out_of_memory()
    with pytest.raises(OmniError, match="allocate memory"), text.serve(qwen, inline=True):
        pass
