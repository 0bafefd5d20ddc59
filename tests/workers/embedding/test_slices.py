"""How a list of inputs is cut into forwards."""

from hypothesis import given
from hypothesis import strategies as st

from omnistage.workers.embedding.slices import slices


@given(st.lists(st.tuples(st.integers(0, 999), st.integers(1, 300)), min_size=1, max_size=60))
def test_each_input_is_in_one_slice_that_fits_the_budget_with_little_padding(inputs):
    sizes, lengths = zip(*inputs, strict=True)
    made = list(slices(sizes, lengths.__getitem__, max_length=200, budget=150))
    assert sorted(index for each in made for index in each.indexes) == [*range(len(inputs))]
    for indexes, counted, width in made:
        assert counted == [lengths[index] for index in indexes]
        assert width == min(200, max(counted))
        padded = width * len(indexes)
        assert len(indexes) == 1 or padded <= min(150, 1.2 * sum(counted) + 48)


def test_inputs_of_like_lengths_share_a_slice_wherever_they_are_in_the_list():
    lengths = [100, 5, 104, 6, 98, 5]
    made = slices(lengths, lengths.__getitem__, max_length=512, budget=2048)
    assert [each.indexes for each in made] == [[1, 5, 3], [4, 0, 2]]


def test_the_first_slice_tokenizes_little_of_a_long_list():
    counted = []
    first = next(slices([9] * 999, lambda i: counted.append(i) or 10, max_length=64, budget=100))
    assert len(first.indexes) == 10 and len(counted) == 11
