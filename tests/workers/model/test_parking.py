"""A parked call continues where it stopped, as if no other call had run in between."""

import subprocess
import sys

import torch

from omnistage.workers.model.parking import ParkedCall, park


def test_values_pass_both_ways_and_the_call_knows_itself():
    call = ParkedCall(lambda: park(ParkedCall.current()) + 1)
    assert call.resume() is call and ParkedCall.current() is None
    assert call.resume(1) == 2 and call.dead


def test_interleaved_calls_draw_the_numbers_that_they_would_alone():
    def draw_twice():
        first = torch.rand(1).item()
        park()
        return [first, torch.rand(1).item()]

    calls = [ParkedCall(draw_twice, [torch.default_generator], seed) for seed in (1, 2)]
    drawn = [call.resume() for call in calls * 2][2:]
    for seed, numbers in zip((1, 2), drawn, strict=True):
        assert numbers == torch.rand(2, generator=torch.Generator().manual_seed(seed)).tolist()


def test_a_cancelled_call_cleans_up_at_once():
    def work():
        try:
            park()
        finally:
            cleaned.append(True)

    cleaned, call = [], ParkedCall(work)
    call.resume()
    call.cancel()
    assert cleaned and call.dead


def test_function_stages_can_park_without_torch():
    script = "import sys, omnistage.workers.model.parking; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0
