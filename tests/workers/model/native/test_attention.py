"""The native attention gives what torch's does."""

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from omnistage.workers.model.native.attention import full_attention, suits

pytestmark = pytest.mark.usefixtures("kernel_threads")


@pytest.mark.parametrize("integers", [False, True])
@pytest.mark.parametrize(
    ("queries", "lengths", "dim"), [(1, (1, 33, 700), 64), (1, (5,), 96), (131, (1, 257, 600), 32)]
)
def test_each_run_of_rows_attends_to_its_own_keys(queries, lengths, dim, integers):
    torch.manual_seed(0)
    query = 3 * torch.randn(2 * len(lengths), queries, 4, dim).transpose(1, 2)
    keys, values = ([torch.randn(2, n, 2, dim).transpose(1, 2) for n in lengths] for _ in "kv")
    assert suits(query, keys, values)
    got = full_attention(query, keys, values, scale=0.2, integers=integers)
    calls = zip(query.split(2), keys, values, strict=True)
    wanted = torch.cat(
        [scaled_dot_product_attention(*c, scale=0.2, enable_gqa=True) for c in calls]
    )
    limit = 0.02 if integers and queries > 1 else 2e-5
    torch.testing.assert_close(got, wanted.transpose(1, 2), atol=limit, rtol=0)


@pytest.mark.parametrize("integers", [False, True])
def test_equal_extremes_do_not_overflow_and_a_nan_shows(integers):
    ones = torch.ones(1, 1, 512, 128)
    for each in (ones, 0 * ones):
        got = full_attention(each, [each], [-ones], scale=None, integers=integers)
        torch.testing.assert_close(got, -ones.transpose(1, 2))
    for at in range(3):
        query, key, value = given = [ones.clone() for _ in range(3)]
        given[at][0, 0, 7, 7] = torch.nan
        assert full_attention(query, [key], [value], scale=None, integers=integers).isnan().any()
