"""Decode steps that are captured once and then replayed.

A CPU has no CUDA graphs, so a recording of torch's operators stands in for one."""

import logging

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from omnistage import ConfigError
from omnistage.workers.text.runners import cuda_graphs, modes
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


@pytest.fixture
def replays(monkeypatch):
    """The number of rows in each replay."""
    rows = []

    def capture(step, inputs):
        with Graph() as graph:
            logits = step(inputs)

        def replay():
            rows.append(len(inputs))
            graph.replay()
            return logits

        return replay

    monkeypatch.setattr(cuda_graphs, "capture", capture)
    monkeypatch.setattr(modes.Mode, "uses_graphs", lambda *_: True)
    return rows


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
        again = answers(omni, *requests)  # from slots that idled through the others' steps
        assert [output.token_ids for output in again] == expected
        assert again[1].usage.cached_tokens == again[1].usage.prompt_tokens - 1
        # It outgrows the first length, and the buffers that the first records wrote to.
        long = "one two three " * 40
        assert answers(omni, ask(long, max_tokens=16))[0].token_ids == stock.greedy(long, 16)

        omni.sleep("w", level=2)
        omni.wake_up("w")
        replays.clear()
        assert answers(omni, requests[3])[0].token_ids == expected[3] and replays
        replays.clear()
        (watched,) = answers(omni, ask(PROMPTS[0], max_tokens=4, hidden_states=[-1]))
        assert watched.token_ids == expected[0] and not replays


def test_a_model_that_reads_a_tensor_decodes_as_ever(tmp_path, replays, monkeypatch, caplog):
    stock = Stock(model := save_tiny("Qwen3", tmp_path, vocab_size=SMALL_VOCAB))
    norm = type(stock.model.model.norm)
    forward = norm.forward
    monkeypatch.setattr(norm, "forward", lambda self, x: forward(self, x) * bool(x.any()))
    with caplog.at_level(logging.WARNING), serve(model, device="cpu", inline=True) as omni:
        (output,) = answers(omni, ask(PROMPTS[1], max_tokens=6))
    assert output.token_ids == stock.greedy(PROMPTS[1], 6) and not replays
    assert caplog.text.count("decoding without CUDA graphs") == 1


def test_cuda_graphs_are_refused_on_a_cpu(tmp_path):
    with pytest.raises(ConfigError, match="cuda_graphs: needs the mode `packed`, on one CUDA"):
        serve(
            save_tiny("Qwen3", tmp_path, vocab_size=SMALL_VOCAB),
            device="cpu",
            inline=True,
            cuda_graphs=True,
        ).start()
