"""What the warm-up finds out: how many rows pay, and what else may merge."""

import functools
import logging
import os
import subprocess
import sys
import time

import pytest
import torch
from diffusers import AutoencoderKL, FluxTransformer2DModel, QwenImageTransformer2DModel
from msgspec import structs
from transformers import T5EncoderModel

from omnistage.stages.types.diffusion import DiffusionOptions
from omnistage.workers.diffusion.merge import Call, SharedModel
from omnistage.workers.diffusion.warmup import batch_size as rows
from omnistage.workers.diffusion.warmup import example as warm_up
from omnistage.workers.diffusion.warmup import saved_costs
from tests.families import FAMILIES, TOLERANCE, gap
from tests.support import together
from tests.support.diffusion import Stock, ask, saved_family, serve, without_coder_trial

FLUX = {"height": 16, "width": 16, "max_sequence_length": 8, "num_inference_steps": 2}
CPU, TWELVE = torch.device("cpu"), DiffusionOptions(model="a/b", max_batch_size=12)


@pytest.fixture(scope="module")
def two_block_flux(tmp_path_factory):
    """A warm-up makes about 100 forwards, whose time goes with the number of blocks."""
    pipe = FAMILIES["flux"].build()
    del pipe.transformer.transformer_blocks[1:], pipe.transformer.single_transformer_blocks[1:]
    pipe.transformer.register_to_config(num_layers=1, num_single_layers=1)
    pipe.save_pretrained(folder := tmp_path_factory.mktemp("flux"))
    return folder


@pytest.fixture(autouse=True)
def timings(monkeypatch, tmp_path):
    """The folder of saved timings. Each test has its own, since most of them invent timings."""
    monkeypatch.setattr(saved_costs, "timings_folder", lambda: tmp_path / "timings")
    return tmp_path / "timings"


def timed_as(monkeypatch, seconds):
    """`seconds` gives a forward's time from its part and its number of requests."""
    monkeypatch.setattr(rows, "_seconds", lambda call, count, _: seconds(call.model.part, count))
    monkeypatch.setattr(rows, "_cpu_waits", dict)
    monkeypatch.setattr(warm_up, "_QUICK_AUXILIARY_S", float("inf"))


def spy(monkeypatch, kind, name, change=lambda output, first: output):
    """Notes the rows of each call."""
    stock, seen = getattr(kind, name), []

    @functools.wraps(stock)
    def noting(self, *args, **kwargs):
        seen.append(len(first := args[0] if args else next(iter(kwargs.values()))))
        return change(stock(self, *args, **kwargs), first)

    monkeypatch.setattr(kind, name, noting)
    return seen


def too_large(count):
    if count > 2:
        raise MemoryError
    return 0.01


@pytest.mark.parametrize(
    ("seconds", "requests"),
    [
        (lambda count: 0.01, 12),  # free up to max_batch_size
        (lambda count: 0.01 * max(count, 4), 4),  # the device is full at four
        (lambda count: 0.01 * count, 1),  # it is full at one
        (lambda count: 0.2 + 0.02 * count, 4),  # more would pay, but make a step too long
        (too_large, 2),
    ],
)
def test_rows_are_capped_where_batching_stops_paying(monkeypatch, seconds, requests):
    timed_as(monkeypatch, lambda _, count: seconds(count))
    call = Call(SharedModel(lambda sample: sample), {}, rows=2)
    assert rows.measure_rows(call, CPU, TWELVE) == 2 * requests


def measured(monkeypatch, full_at, options=TWELVE, call_rows=1):
    """Return the rows of a step, on a device that is now full at that many requests."""
    timed_as(monkeypatch, lambda _, count: 0.01 * max(count, full_at))
    call = Call(SharedModel(lambda sample: sample), {}, rows=call_rows)
    return rows.measure_rows(call, CPU, options)


def test_a_later_start_of_the_same_stage_reuses_the_timings(monkeypatch):
    assert [measured(monkeypatch, full_at) for full_at in (4, 2)] == [4, 4]
    assert measured(monkeypatch, 2, structs.replace(TWELVE, dtype="bfloat16")) == 2
    assert measured(monkeypatch, 1, call_rows=2) == 2


@pytest.mark.parametrize("content", [None, b"", b"{}", b'{"1": "x"}'])
def test_timings_that_are_old_or_damaged_are_taken_again(monkeypatch, timings, content):
    assert measured(monkeypatch, 4) == 4
    (file,) = timings.iterdir()
    if content is None:
        os.utime(file, (0, 0))
    else:
        file.write_bytes(content)
    assert [measured(monkeypatch, full_at) for full_at in (2, 4)] == [2, 2]


def test_timings_that_memory_cut_short_are_not_kept(monkeypatch):
    timed_as(monkeypatch, lambda _, count: too_large(count))
    assert rows.measure_rows(Call(SharedModel(lambda sample: sample), {}, rows=1), CPU, TWELVE) == 2
    assert measured(monkeypatch, 4) == 4


def test_a_burst_of_other_work_does_not_hide_the_larger_sizes(monkeypatch):
    slowdowns = iter([30] * 4)
    timed_as(monkeypatch, lambda _, count: 0.01 * max(count, 8) / 8 * next(slowdowns, 1))
    assert rows.measure_rows(Call(SharedModel(lambda sample: sample), {}, rows=1), CPU, TWELVE) == 8


@pytest.mark.skipif(not os.path.exists("/proc/self/schedstat"), reason="needs Linux")
def test_timings_are_not_kept_if_another_process_shared_the_core(monkeypatch, timings):
    def work(*_):
        began, cpu_began = time.perf_counter(), time.thread_time()
        while time.thread_time() < cpu_began + 0.03:
            pass
        return time.perf_counter() - began

    monkeypatch.setattr(rows, "_seconds", work)
    call, cores = Call(SharedModel(lambda sample: sample), {}, rows=1), os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cores)})
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as rival:
        try:
            rows.measure_rows(call, CPU, structs.replace(TWELVE, max_batch_size=2))
        finally:
            rival.kill()
            os.sched_setaffinity(0, cores)
    assert not timings.exists()


def test_a_stage_starts_where_timings_cannot_be_kept(monkeypatch, timings):
    timings.touch()
    assert [measured(monkeypatch, full_at) for full_at in (4, 2)] == [4, 2]


def test_a_measured_cap_counts_a_larger_picture_as_more_rows(monkeypatch, caplog, two_block_flux):
    timed_as(monkeypatch, lambda _, count: 0.01 * max(count, 4))
    seen = spy(monkeypatch, FluxTransformer2DModel, "forward")
    flux = serve(two_block_flux, defaults=FLUX | {"output_type": "latent"}, inline=True)
    with caplog.at_level(logging.INFO), without_coder_trial(), flux as omni:
        assert omni.health()["p"][0].reason.endswith("up to 4 rows a step")
        for width, most in ((16, 4), (32, 2), (8, 8)):
            count = most + 2
            for requests in (
                [ask("sea", seed, width=width, num_inference_steps=6) for seed in range(count)],
                [ask("sea", 0, width=width, n=count)],
            ):
                seen.clear()
                together(omni, requests)
                assert max(seen) == most
    assert "mode merged: merged runs equal solo runs" in caplog.text


def mixing(output, latents):
    return (output[0] + output[0].mean(0),)


@pytest.mark.parametrize(
    ("decoder_seconds", "change", "encoded", "decoded"),
    [
        (lambda count: 0.01, None, 4, 4),
        (lambda count: 0.01 * count, None, 4, 1),  # it would gain nothing
        (lambda count: 0.01, mixing, 4, 1),  # it would be wrong
    ],
)
def test_encoders_and_decoders_merge_only_where_that_is_right_and_pays(
    monkeypatch, two_block_flux, decoder_seconds, change, encoded, decoded
):
    timed_as(monkeypatch, lambda part, count: decoder_seconds(count) if part == "decoder" else 0.01)
    encodings = spy(monkeypatch, T5EncoderModel, "forward")
    decodings = spy(monkeypatch, AutoencoderKL, "decode", *filter(None, [change]))
    request = ask("noon sky over sea", 7, n=4)
    with serve(two_block_flux, defaults=FLUX, inline=True) as omni:
        encodings.clear(), decodings.clear()
        (result,) = together(omni, [request])
        assert (max(encodings), max(decodings)) == (encoded, decoded)
        sizes = [ask("dawn sky over sea", 1, width=8), ask("night sky over forest", 2)]
        stock = Stock(two_block_flux, FLUX)
        apart = together(omni, sizes)
    for each, outcome in zip([request, *sizes], [result, *apart], strict=True):
        stock.check(each, outcome)
    assert [each.stats["p"].largest_batch for each in apart] == [1, 1]  # only steps count


def test_texts_are_not_padded_for_a_model_that_ignores_its_mask(monkeypatch):
    stock = QwenImageTransformer2DModel.forward

    @functools.wraps(stock)
    def careless(self, **arguments):
        return stock(self, **arguments | {"encoder_hidden_states_mask": None})

    monkeypatch.setattr(QwenImageTransformer2DModel, "forward", careless)
    family = FAMILIES["qwen-image"]
    requests = [family.request(i, num_inference_steps=6) for i in (0, 2, 4)]
    qwen = serve(saved_family("qwen-image"), defaults=family.defaults, rows_per_step=8, inline=True)
    with without_coder_trial(), qwen as omni:
        results = together(omni, requests)
    for request, result in zip(requests, results, strict=True):
        assert gap(result["p"].images[0], family.stock(family.build(), request)) <= TOLERANCE
    assert [result.stats["p"].largest_batch for result in results] == [2, 1, 2]
