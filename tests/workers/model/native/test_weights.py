"""The native linear kernel against float64 arithmetic, for weights of each width."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import linear

from omnistage.workers.model.native.weights import PackedWeight, QuantizedWeight

pytestmark = pytest.mark.usefixtures("kernel_threads")


@given(
    st.sampled_from([(32, False), (16, False), (8, False), (8, True), (4, True)]),
    st.sampled_from([0, 1, 2, 5, 6, 7, 13, 65, 400]),
    st.sampled_from([32, 96, 1024]),
    st.sampled_from([1, 16, 33, 530]),
)
def test_any_shape_is_right_and_a_row_does_not_depend_on_the_others(kind, rows, inputs, outputs):
    bits, integers = kind
    torch.manual_seed(0)
    weight, bias = torch.randn(outputs, inputs).half().float(), torch.randn(outputs)
    x, packed = torch.randn(inputs, rows).T, PackedWeight.of(weight, *kind)
    if bits < 16:
        stored = packed.dequantized()
        assert (stored - weight).abs().max() <= 1.01 * weight.abs().max() / (
            2 ** (bits - 1) if integers else 16
        )
        weight = stored
    got, exact = packed.linear(x, bias), linear(x.double(), weight.double(), bias.double())
    assert got.shape == exact.shape
    assert ((got - exact).abs() <= (3e-4 if integers else 1e-5) * inputs**0.5).all()
    assert packed.linear(x[-1:], bias).equal(got[-1:])


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_rounding_the_inputs_hides_no_nan_and_makes_none(bits, poison):
    weight, x = torch.randn(20, 64), torch.randn(3, 64)
    weight[0], x[0, 5], x[1] = 0, poison, 0
    got = PackedWeight.of(weight, bits, True).linear(x, None)
    assert got[0].isnan().all() and not got[1].any() and got[2].isfinite().all()


def test_a_quantized_weight_reads_as_floats_and_refuses_a_write_or_a_wrong_input():
    packed = PackedWeight.of(torch.randn(20, 64), 4, True)
    weight, x = torch.nn.Parameter(QuantizedWeight(packed), False), torch.randn(64)
    assert (weight @ x).equal(packed.dequantized() @ x)
    assert linear(x, weight, None).equal(packed.linear(x, None))
    with pytest.raises(RuntimeError, match="cannot be changed"):
        weight.zero_()
    with pytest.raises(RuntimeError, match="expected 64 float32 values"):
        linear(x[:32], weight, None)
