"""Streams and maps at model stages."""

import json

import pytest
import torch
from diffusers import FluxPipeline

from omnistage import InvalidRequest, Progress, SyncOrchestrator
from omnistage.orchestrator.request import streams
from omnistage.transport.messages import STREAM_WINDOW
from omnistage.workers.runtime import outlet
from tests.support import PAINTER, distance, eventually, lines
from tests.support import edge_step as step
from tests.support.text import Stock, save_tiny


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return save_tiny("Qwen3", tmp_path_factory.mktemp("tiny"))


def writer(model, **options):
    defaults = {"raw": True, "temperature": 0, "ignore_eos": True, "max_tokens": 8}
    return {"type": "text", "model": model, "inline": True, "defaults": defaults, **options}


def test_a_model_waits_for_a_slow_reader_and_serves_others_meanwhile(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(outlet, "LEAST_COST", STREAM_WINDOW // 64)  # a window of 64 events
    monkeypatch.setattr(streams, "MAX_BUFFERED_BYTES", 0)
    log, gate = tmp_path / "log", tmp_path / "gate"
    reader = step("watch", inline=True, inputs={"pieces": {"from": "w.text", "stream": "token"}})
    stages = {"w": writer(tiny), "r": reader}
    params = {"w": {"max_tokens": 100}, "r": {"log": str(log), "wait": str(gate)}}
    omni = SyncOrchestrator({"stages": stages})
    with omni, omni.generate_many(["Hi"], params=params) as outcomes:
        eventually(lambda: lines(log))
        # These take their steps together, so the first would have ended before the second.
        other = omni.generate("Ho", params={"w": {"max_tokens": 150}}, outputs=["w"])
        assert omni.rpc("w", "jobs") == [1]
        gate.touch()
        ((_, result),) = outcomes
    assert len(other["w"].token_ids) == 150 and result["r"].value > 64
    assert result["w"].token_ids[:50] == Stock(tiny).greedy("Hi", 50, eos_token_id=None)


def test_a_model_runs_on_each_sentence_of_a_stream(tiny):
    edge = {"from": "say.value", "stream": "sentence", "each": True}
    stages = {"say": step("say", inline=True), "w": writer(tiny, inputs={"prompt": edge})}
    with SyncOrchestrator({"stages": stages}) as omni:
        outputs = omni.generate({"parts": ["One fi", "sh. Two", " fish."]}, seed=5)["w"]
    stock = Stock(tiny)
    expected = [stock.greedy(text, 8, eos_token_id=None) for text in ("One fish.", "Two fish.")]
    assert [output.token_ids for output in outputs] == expected
    assert [output.seed for output in outputs] == [5, 6]


def test_several_prompts_under_one_id_share_steps_and_no_seed(tmp_path):
    sizes = {"num_inference_steps": 3, "height": 64, "width": 64, "max_sequence_length": 8}
    painter = {"type": "diffusion", "model": str(PAINTER), "inline": True, "rows_per_step": 8}
    inputs = {"prompt": {"from": "request.prompts", "each": True}}
    prompts = ["night sky over sea", "noon sky over desert"]
    config = {"stages": {"p": painter | {"inputs": inputs, "defaults": sizes | {"n": 2}}}}
    with SyncOrchestrator(config) as omni:
        omni.start_timeline()
        with omni.stream({"prompts": prompts}, seed=3) as events:
            *events, result = events
        trace = json.loads(omni.stop_timeline(tmp_path / "trace.json").read_text())["traceEvents"]
        with pytest.raises(InvalidRequest, match="item 1: stage 'p'"):
            omni.generate({"prompts": ["night", "x" * 60_000]})
    assert [output.seeds for output in result["p"]] == [[3, 4], [5, 6]]
    assert result.stats["p"].largest_batch == 2
    assert {(e.item, e.step) for e in events if isinstance(e, Progress)} >= {(0, 3), (1, 3)}
    assert [e["args"]["outcome"] for e in trace if e.get("cat") == "stage"] == ["done"] * 2
    generator = torch.Generator().manual_seed(6)
    stock = FluxPipeline.from_pretrained(PAINTER)(prompts[1], generator=generator, **sizes)
    assert distance(result["p"][1].images[1], stock.images[0]) <= 1


def test_a_manifest_has_the_tensors_of_outputs_alone(tiny, tmp_path, cli):
    asked = {"raw": True, "max_tokens": 2, "logprobs": True}
    stages = {name: writer(tiny, defaults=asked) for name in ("inner", "outer")}
    (tmp_path / "p.yaml").write_text(json.dumps({"stages": stages, "outputs": ["outer"]}))
    cli("run", "p.yaml", "Hi", "--out", "o")
    record = json.loads((tmp_path / "o/manifest.jsonl").read_text())
    inner, outer = record["stages"]["inner"], record["stages"]["outer"]
    assert record["files"] == [outer["logprobs"]] and inner["text"] == outer["text"]
    assert {*outer} - {*inner} == {"logprobs"} and "kv_cache" not in outer
