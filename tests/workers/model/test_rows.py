"""Joining calls' rows and splitting them again gives each call back its own values."""

from typing import NamedTuple

import torch
from transformers.modeling_outputs import BaseModelOutput

from omnistage.workers.model.rows import RowLayout, join, padded_row, select_rows


class Pair(NamedTuple):
    rows: list
    note: str


def test_a_split_keeps_containers_and_a_join_undoes_it():
    states, layout = torch.rand(3, 2), RowLayout()
    whole = {"out": BaseModelOutput(states), "pair": Pair(["a", "b", "c"], "shared")}
    first, rest = layout.split(whole, [1, 2], ())
    assert torch.equal(rest["out"].last_hidden_state, states[1:])
    assert first["pair"] == rest["pair"] == whole["pair"]
    joined = join([first, rest], layout.observe(whole, 3, ()))
    assert torch.equal(joined["out"].last_hidden_state, states) and joined["pair"] == whole["pair"]


def test_untouched_slices_join_without_a_copy():
    states, ids, wholes = torch.rand(3, 2), torch.arange(5), {}
    first, rest = RowLayout().split((states, ids), [1, 2], (), wholes)
    joined = join([first, rest], None, (), wholes=wholes)
    assert joined[0] is states and joined[1] is ids
    changed, _ = join([first, (rest[0] * 0, ids)], None, (), wholes=wholes)
    assert torch.equal(changed[0], states[0]) and not changed[1:].any()


def test_selected_rows_may_repeat_the_last():
    whole = {"x": torch.arange(3), "names": ["a", "b", "c"], "ids": torch.arange(3)}
    own = select_rows(whole, {("x",), ("names",)}, [1, 2, 2])
    assert (own["x"].tolist(), own["names"]) == ([1, 2, 2], ["b", "c", "c"])
    assert own["ids"] is whole["ids"]


def test_a_padded_row_loses_its_padding_and_the_cache():
    tokens, logits = torch.rand(2, 4, 3), torch.rand(2, 4)
    own = padded_row({"tokens": tokens, "logits": logits, "cache": object()}, 0, [2, 4])
    assert torch.equal(own["tokens"], tokens[:1, :2]) and torch.equal(own["logits"], logits[:1])
    assert own["cache"] is None
