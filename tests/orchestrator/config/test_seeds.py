"""A torch.Generator serves as a seed."""

import pytest
import torch
from diffusers import DiffusionPipeline

from omnistage import InvalidRequest, Request, SyncOrchestrator
from tests.support import PAINTER, distance


def seeded(seed):
    return torch.Generator("cpu").manual_seed(seed)


@pytest.fixture(scope="module")
def omni(tmp_path_factory):
    steps = tmp_path_factory.mktemp("seeds") / "echo.py"
    steps.write_text("def echo(seed=None, noise=None):\n    return seed\n")
    echo = {"type": "function", "call": f"{steps}:echo", "inline": True}
    stages = {"f": echo, "g": echo | {"inputs": {"seed": "request.noise"}}}
    with SyncOrchestrator({"stages": stages}) as omni:
        yield omni


def test_a_fresh_generator_is_its_seed_wherever_one_is_taken(omni):
    result = omni.generate({}, seed=seeded(1), params={"f": {"seed": seeded(2)}})
    assert (result.seed, result["f"].value, result.params["f"]["seed"]) == (1, 2, 2)
    result = omni.generate({"seed": seeded(3), "noise": seeded(2**63 - 1)})
    assert (result["f"].value, result["g"].value) == (3, 2**63 - 1)
    with omni.stream({}, seed=seeded(4)) as events:
        assert list(events)[-1].seed == 4


def test_repeated_uses_differ_reproducibly(omni):
    generator = seeded(7)
    first, *later = (omni.generate({}, seed=generator).seed for _ in range(3))
    assert first == 7 and len({first, *later}) == 3
    with omni.generate_many([{}, Request({}, seeded(9)), {}, {}], seed=seeded(7)) as outcomes:
        assert [result.seed for _, result in sorted(outcomes)] == [7, 9, *later]


def test_a_generator_that_was_used_or_has_too_large_a_seed_is_drawn_from(omni):
    def used():
        torch.randn(1, generator=(generator := seeded(7)))
        return generator

    for make in (used, lambda: seeded(2**64 - 1)):
        one, two = (omni.generate({}, seed=make()).seed for _ in range(2))
        assert one == two != make().initial_seed()
    with pytest.raises(InvalidRequest, match="seed: expected an integer"):
        omni.generate({}, seed=[seeded(1)])


@pytest.mark.system
def test_the_picture_equals_stock_and_the_reported_seed_recreates_it():
    small = {"height": 64, "width": 64, "max_sequence_length": 8, "num_inference_steps": 3}
    stock = DiffusionPipeline.from_pretrained(PAINTER)("noon sky", **small, generator=seeded(5))
    stage = {"type": "diffusion", "model": str(PAINTER), "device": "cpu", "max_batch_size": 1}
    with SyncOrchestrator({"stages": {"p": stage | {"defaults": small, "inline": True}}}) as omni:
        generator = seeded(5)
        first, second = (omni.generate("noon sky", seed=generator) for _ in range(2))
        again = omni.generate("noon sky", seed=second.seed)
    first, second, again = (result["p"].images[0] for result in (first, second, again))
    assert distance(first, stock.images[0]) <= 1 < distance(first, second)
    assert distance(second, again) == 0
