"""What the encoders compute, and in which steps. These tests drive an engine by hand."""

import threading
from collections import Counter
from itertools import count, pairwise
from types import SimpleNamespace

import pytest
import torch
from peft import LoraConfig, get_peft_model

from omnistage import InvalidRequest
from omnistage.stages.types.text import TextOptions
from omnistage.workers.runtime.engine import Job
from omnistage.workers.runtime.scheduler import Entry, Scheduler
from omnistage.workers.text.engine import TextEngine
from omnistage.workers.text.input import processor
from omnistage.workers.text.runners import encoders
from tests.support import hearing
from tests.support.hearing import Stock, picture, sound, user
from tests.support.multimodal import Seeing, gemma3
from tests.support.text import answers, serve
from tests.support.text_tensors import of

SETTINGS = {"max_tokens": 10, "repetition_penalty": 1.5}


class Bench:
    """An engine and its scheduler, without a loop. `rows` has each product of the tower's last
    linear layer, counted in items."""

    def __init__(self, folder, kind, **options):
        with torch.no_grad():  # The engine turns gradients off for its thread.
            self.engine = TextEngine(TextOptions(model=str(folder), device="cpu", **options), 1)
        self.scheduler, self.jobs, self.steps = Scheduler(self.engine.limits), {}, []
        self.rows, self._ids = [], count()
        tower = self.engine.model.get_encoder(kind).named_modules()
        layer = next(module for name, module in tower if name.endswith("fc2"))
        forward, per_item = layer.forward, {"image": 16, "audio": 200}[kind]

        def counted(x):
            self.rows.append(x.shape[:-1].numel() // per_item)
            return forward(x)

        layer.forward = counted

    def open(self, inputs, salt=None, **params):
        fields = {"id": next(self._ids), "inputs": inputs, "params": SETTINGS | params}
        unused = dict.fromkeys(("tenant", "stream", "inlet"))
        job = Job(SimpleNamespace(**fields, **unused, cache_salt=salt), None)
        job.params["seed"] = 0
        self.engine.open(job)
        self.jobs[job.id] = job
        self.scheduler.add(Entry(job.id, job.need))
        return job

    def step(self):
        self.steps.append(jobs := [self.jobs[id] for id in self.scheduler.next()])
        self.engine.step(jobs)
        for job in jobs:
            self.scheduler.update(job.id, job.need)
            if job.output or job.error:
                self.close(job)

    def close(self, job):
        self.scheduler.remove(job.id)
        self.engine.close(self.jobs.pop(job.id))

    def finish(self, *jobs):
        while any(job.id in self.jobs for job in jobs):
            self.step()
        return [job.error or job.output["token_ids"] for job in jobs]

    def run(self, *chats, **options):
        self.rows.clear()
        return self.finish(*(self.open({"messages": chat}, **options) for chat in chats))


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Gemma 3 runs as `packed`, and Qwen2-Audio in the merged runner."""
    seeing, listening = map(tmp_path_factory.mktemp, ("gemma3", "qwen2_audio"))
    hearing.qwen2_audio(listening)
    return {
        "image": (seeing, Seeing.tiny(gemma3, seeing), picture),
        "audio": (listening, Stock(listening), lambda seed: sound(seed, 1 + seed % 3)),
    }


@pytest.fixture(scope="module", params=["image", "audio"])
def shared(request, models):
    folder, stock, make = models[request.param]
    bench = Bench(folder, request.param, prefill_chunk=4)
    assert bench.engine.ready.mode == {"image": "packed", "audio": "layers"}[request.param]
    return bench, stock, make


def test_requests_share_the_encoders_products_and_each_item_is_encoded_once(shared):
    bench, stock, make = shared
    a, b, c, d = map(make, range(4))
    chats = [user(a, "One"), user(b, "Two"), user("Three", a), user(c, a, c, "Four")]
    assert bench.run(*chats) == [*map(stock.greedy, chats)]
    assert bench.rows == [3]
    answer = {"role": "assistant", "content": [{"type": "text", "text": "Yes"}]}
    later = [*chats[0], answer, *user(d, "And this?")]
    assert bench.run(later) == [stock.greedy(later)] and bench.rows == [1]
    assert bench.run(later) == [stock.greedy(later)] and bench.rows == []
    assert bench.run(later, salt="other") == [stock.greedy(later)] and bench.rows == [2]


def decoding(bench):
    job = bench.open({"prompt": "Hi"}, max_tokens=1000, ignore_eos=True)
    while not job.state.sequence.tokens[job.state.sequence.prompt_length :]:
        bench.step()
    return job


def test_a_stream_gets_every_other_step_beside_a_long_prompt(shared):
    bench, stock, make = shared
    stream, chat = decoding(bench), user(make(4), "word " * 40)
    job, products = bench.open({"messages": chat}), Counter()
    while job.state is None:
        bench.step()
    bench.steps.clear()
    before = len(stream.state.sequence.tokens)
    model = bench.engine.model
    hooks = [
        module.register_forward_hook(lambda *_: products.update([len(bench.steps)]))
        for module in model.modules()
        if isinstance(module, torch.nn.Linear)
    ]
    encoding = 0
    while len(job.state.sequence.tokens) == job.state.sequence.prompt_length:
        encoding += bool(job.state.sequence.unencoded)
        bench.step()
    for hook in hooks:
        hook.remove()
    own = [at + 1 for at, jobs in enumerate(bench.steps) if job in jobs]
    assert encoding > 1 and len(bench.steps) - encoding > 8
    assert {b - a for a, b in pairwise(own)} == {2}
    assert max(products[at] for at in own) < len(hooks) / 3
    assert len(stream.state.sequence.tokens) - before >= len(own) - 1
    assert bench.finish(job) == [stock.greedy(chat)]
    bench.close(stream)


def test_a_stream_goes_on_while_media_are_decoded_and_a_bad_one_fails_alone(shared, monkeypatch):
    bench, stock, make = shared
    decoded, gate = processor.MediaProcessor.decoded, threading.Event()
    slow = lambda *args: gate.wait(60) and decoded(*args)  # noqa: E731
    monkeypatch.setattr(processor.MediaProcessor, "decoded", slow)
    stream, chat = decoding(bench), user(make(5), "Well?")
    kind = chat[0]["content"][0]["type"]
    good, gone = bench.open({"messages": chat}), bench.open({"messages": chat})
    bad, before = bench.open({"prompt": "Hi", kind: 5}), len(stream.state.sequence.tokens)
    for _ in range(10):
        bench.step()
    assert len(stream.state.sequence.tokens) == before + 5
    bench.close(gone)
    gate.set()
    tokens, refusal = bench.finish(good, bad)
    assert tokens == stock.greedy(chat) and isinstance(refusal, InvalidRequest)
    bench.close(stream)


def test_a_request_that_leaves_or_is_preempted_at_any_step_harms_no_other(shared):
    bench, stock, make = shared
    chat, stream = user(make(6), "word " * 10), decoding(bench)
    for steps in range(1, 60, 7):
        leaving, staying = (bench.open({"messages": chat}, salt=str(steps)) for _ in range(2))
        while staying.state is None:
            bench.step()
        for _ in range(steps):
            bench.step()
        if leaving.id in bench.jobs:
            bench.close(leaving)
        if steps % 2 and staying.id in bench.jobs:
            bench.engine.preempt(staying)
            bench.scheduler.update(staying.id, staying.need)
        assert bench.finish(staying) == [stock.greedy(chat)]
    bench.close(stream)


def test_the_cache_keeps_the_most_recently_used_outputs_that_fit(models):
    folder, stock, _ = models["image"]
    size = 4 * 32 * 4  # A picture's tokens, their width, and a float's bytes.
    bench = Bench(folder, "image", encoder_cache_memory=2 * size + 1)
    encoded = []
    for seed in (0, 1, 0, 2, 0, 1):
        bench.run(user(picture(seed), "Hi"))
        encoded.append(sum(bench.rows))
    assert encoded == [1, 1, 0, 1, 0, 1]
    many = user(*map(picture, range(5)), "Hi")
    assert bench.run(many) == [stock.greedy(many)]
    assert bench.engine.methods["encoder_cache_bytes"]() == 2 * size


def test_outputs_that_do_not_join_as_stocks_are_cached_together_or_not_at_all(models, monkeypatch):
    folder, stock, _ = models["image"]
    joined, chat = encoders._joined, user(picture(0), picture(1), "Hi")
    monkeypatch.setattr(encoders, "_joined", lambda outputs: joined(outputs[:1] * len(outputs)))
    bench = Bench(folder, "image")
    assert bench.run(chat, chat) == [stock.greedy(chat)] * 2 and bench.rows == [2]
    monkeypatch.setattr(encoders, "_without_inner_states", lambda output: type(output)())
    bench = Bench(folder, "image")
    assert "outputs for images are not cached" in bench.engine.ready.reason
    assert bench.run(chat, chat) == [stock.greedy(chat)] * 2 and bench.rows == [4]


@pytest.mark.system
def test_adapters_weight_updates_and_sleep_get_no_stale_output(models, tmp_path):
    folder = models["audio"][0]
    stock, chat = Stock(folder), user(sound(0), "Well?")
    before, name = stock.greedy(chat), "model.audio_tower.conv1.weight"

    def tokens(**params):
        return answers(omni, of({"messages": chat}, **SETTINGS, **params))[0].token_ids

    adapted = Stock(folder)
    lora = LoraConfig(target_modules=["fc2"], init_lora_weights=False, lora_alpha=64)
    get_peft_model(adapted.model, lora).save_pretrained(tmp_path)
    weight = stock.model.get_parameter(name).data.neg_()
    with serve(str(folder), device="cpu", inline=True) as omni:
        omni.add_lora("w", "ears", str(tmp_path))
        assert tokens() == before != tokens(lora="ears") == adapted.greedy(chat)
        omni.update_weights("w", {name: weight})
        assert tokens() == stock.greedy(chat) != before
        assert omni.rpc("w", "encoder_cache_bytes") > [0]
        omni.sleep("w", 2)
        assert omni.rpc("w", "encoder_cache_bytes") == [0]
        omni.wake_up("w")
        omni.update_weights("w", {name: -weight})
        assert tokens() == before
