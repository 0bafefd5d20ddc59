"""One batch samples for requests of any settings. transformers' warpers are the oracle."""

import torch
import transformers as hf
from hypothesis import given
from hypothesis import strategies as st

from omnistage.stages.types.text import TextRequest
from omnistage.workers.text.output import sampling
from omnistage.workers.text.sequence import Sequence

CONFIG, WIDTH = hf.GenerationConfig(), 700
requests = st.builds(
    TextRequest,
    seed=st.integers(0, 2**63 - 1),
    temperature=st.sampled_from([0, 0.3, 1, 4]),
    top_k=st.sampled_from([-1, 0, 1, 5, 300, 5000]),
    top_p=st.sampled_from([1, 0.9, 0.2, 1e-9]),
    min_p=st.sampled_from([0, 0.1, 1]),
    repetition_penalty=st.sampled_from([1, 3]),
    frequency_penalty=st.sampled_from([0, 2]),
)


def logits(rows):
    return 2 * torch.randn(rows, WIDTH, generator=torch.Generator().manual_seed(0))


def samplers(requests, length=0):
    made = [sampling.Sampler(each, Sequence([1, 2]), CONFIG, WIDTH) for each in requests]
    for sampler in made:
        sampler._sequence.tokens += range(length)
    return made


@given(st.lists(requests, min_size=1, max_size=5))
def test_a_token_does_not_depend_on_the_neighbours(requests):
    rows = logits(len(requests))
    pairs = zip(rows, samplers(requests, 300), strict=True)
    alone = [sampling.sample(row[None].clone(), [sampler], CONFIG)[0] for row, sampler in pairs]
    assert sampling.sample(rows, samplers(requests, 300), CONFIG) == alone


@given(st.lists(requests.filter(lambda each: each.temperature), min_size=1, max_size=5))
def test_each_row_gets_the_chances_of_transformers_warpers(requests):
    rows = logits(len(requests))
    chances = sampling._chances(rows - rows.amax(-1, keepdim=True), samplers(requests), CONFIG)
    for request, row, got in zip(requests, rows, chances, strict=True):
        warpers = [
            hf.TemperatureLogitsWarper(float(request.temperature)),
            hf.TopKLogitsWarper(request.top_k if request.top_k > 0 else WIDTH),
            hf.TopPLogitsWarper(request.top_p),
            hf.MinPLogitsWarper(request.min_p),
        ]
        expected = hf.LogitsProcessorList(warpers)(None, row[None])[0].softmax(-1)
        torch.testing.assert_close(got / got.sum(), expected)


def test_draws_follow_the_chances_within_and_across_blocks():
    chances = torch.zeros(WIDTH)
    chances[[3, 200, 300, 699]] = torch.tensor([0.1, 0.4, 0.2, 0.3])
    seeds = samplers([TextRequest(seed=seed, top_k=0) for seed in range(2000)])
    positions = [samplers([TextRequest(seed=0, top_k=0)], length)[0] for length in range(2000)]
    for own in (seeds, positions):
        tokens = torch.tensor(sampling.sample(chances.log().repeat(2000, 1), own, CONFIG))
        shares = tokens.bincount(minlength=WIDTH) / 2000
        assert (shares > 0).equal(chances > 0) and (shares - chances).abs().max() < 0.035
