"""Decode steps that are captured once and then replayed.

Each test runs on the CPU's own replay, and on a recording of torch's operators that stands in for
a CUDA graph."""

import logging

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from omnistage import ConfigError
from omnistage.workers.model import linear
from omnistage.workers.model.native import replay as native
from omnistage.workers.model.packed import attention
from omnistage.workers.text.runners import graphs, modes
from tests.support.text import PROMPTS, SMALL_VOCAB, Stock, answers, ask, save_tiny, serve


class Graph(TorchDispatchMode):
    """Like a CUDA graph, this repeats operators on the same memory and runs none of the model's
    Python again. It refuses a model that reads a tensor's value."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        output = operator(*args, **kwargs or {})
        if not all(isinstance(leaf, torch.Tensor) for leaf in tree_leaves(output)):
            raise RuntimeError(f"{operator} reads a tensor")
        self.calls.append((operator, args, kwargs or {}, tree_leaves(output)))
        return output

    def replay(self):
        for operator, args, kwargs, outputs in self.calls:
            for old, new in zip(outputs, tree_leaves(operator(*args, **kwargs)), strict=True):
                if old.data_ptr() != new.data_ptr():
                    old.copy_(new)


def capture_as_cuda_does(step, rows):
    with Graph() as graph:
        logits = step()
    return lambda _: graph.replay() or logits


@pytest.fixture(params=["native", "like CUDA"])
def replays(request, monkeypatch):
    """The number of rows in each replay."""
    counts, stock = [], native.capture if request.param == "native" else capture_as_cuda_does

    def capture(step, rows):
        run = stock(step, rows)
        return lambda live: counts.append(rows) or run(live)

    if request.param == "native":
        request.getfixturevalue("native_kernels")
        monkeypatch.setattr(native, "capture", capture)
    else:
        monkeypatch.setattr(graphs, "capture_on", lambda _: capture)
        monkeypatch.setattr(modes, "uses_graphs", lambda *_: True)
        monkeypatch.setattr(attention, "library", lambda: None)
        monkeypatch.setattr(linear, "MAX_BYTES", 0)
    return counts


@pytest.mark.parametrize("name", ["Qwen3", "Gemma2"])
def test_replayed_steps_equal_generate_and_spare_the_prefix_cache(name, tmp_path, replays):
    stock, counts = (
        Stock(model := save_tiny(name, tmp_path, vocab_size=SMALL_VOCAB)),
        [4, 9, 3, 14, 7],
    )
    expected = [stock.greedy(prompt, count) for prompt, count in zip(PROMPTS, counts, strict=True)]
    requests = [ask(p, max_tokens=count) for p, count in zip(PROMPTS, counts, strict=True)]
    with serve(model, device="cpu", inline=True) as omni:
        assert [output.token_ids for output in answers(omni, *requests)] == expected
        assert len(replays) >= max(counts) - 2 and max(replays) == 8
        again = answers(omni, *requests)  # from pages that idled through the others' steps
        assert [output.token_ids for output in again] == expected
        assert again[0].usage.cached_tokens == again[0].usage.prompt_tokens - 1
        # It outgrows the first length, and the buffers that the first records wrote to.
        long = "one two three " * 83
        assert answers(omni, ask(long, max_tokens=16))[0].token_ids == stock.greedy(long, 16)

        omni.sleep("w", level=2)
        omni.wake_up("w")
        replays.clear()
        assert answers(omni, requests[3])[0].token_ids == expected[3] and replays
        replays.clear()
        (watched,) = answers(omni, ask(PROMPTS[0], max_tokens=4, hidden_states=[-1]))
        assert watched.token_ids == expected[0] and not replays


@pytest.mark.parametrize(
    ("scaled", "most_replays"),  # A read that the recording cannot see shows in the first replay.
    [(lambda x: x * bool(x.any()), 0), (lambda x: torch.tensor(x.tolist()), 1)],
    ids=["seen", "unseen"],
)
def test_a_model_that_reads_a_tensor_decodes_as_ever(
    scaled, most_replays, tmp_path, replays, monkeypatch, caplog
):
    stock = Stock(model := save_tiny("Qwen3", tmp_path, vocab_size=SMALL_VOCAB))
    norm = type(stock.model.model.norm)
    forward = norm.forward
    monkeypatch.setattr(norm, "forward", lambda self, x: forward(self, scaled(x)))
    with caplog.at_level(logging.WARNING), serve(model, device="cpu", inline=True) as omni:
        (output,) = answers(omni, ask(PROMPTS[1], max_tokens=6))
    assert output.token_ids == stock.greedy(PROMPTS[1], 6) and len(replays) <= most_replays
    assert caplog.text.count("decode steps are not replayed") == 1


def test_cuda_graphs_are_refused_on_a_cpu(tmp_path):
    with pytest.raises(ConfigError, match="cuda_graphs: needs the mode `packed`, on one CUDA"):
        serve(
            save_tiny("Qwen3", tmp_path, vocab_size=SMALL_VOCAB),
            device="cpu",
            inline=True,
            cuda_graphs=True,
        ).start()
