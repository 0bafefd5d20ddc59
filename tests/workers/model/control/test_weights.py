"""Which weights an update may name. tests/orchestrator/control has whole updates."""

import pytest
import torch

from omnistage import InvalidRequest
from omnistage.workers.model.control.weights import Weights


def test_a_quantized_weight_is_refused_and_its_bias_is_not():
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    quantize_(model := torch.nn.Sequential(torch.nn.Linear(32, 32)), Int8WeightOnlyConfig())
    with pytest.raises(
        InvalidRequest, match=r"loaded: 0\.weight is quantized, and cannot be updated$"
    ):
        Weights({"": model}).check({"0.weight": ([32, 32], True), "0.bias": ([32], True)}, None)


def test_names_that_fit_two_components_need_one_to_be_named():
    weights = Weights({"a": torch.nn.Linear(1, 1), "b": torch.nn.Linear(1, 1)})
    with pytest.raises(InvalidRequest, match="fit a and b; say which with `component`"):
        weights.check({"bias": ([1], True)}, None)
    assert weights.check({"bias": ([1], True)}, "b") == {"bias": "b.bias"}
