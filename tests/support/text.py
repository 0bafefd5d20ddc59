"""Tiny random causal models with a real tokenizer, their stock outputs, and a stage, `w`."""

import copy
import functools
import json
import shutil
import tempfile
from pathlib import Path

import torch
import transformers
from transformers import AutoModelForCausalLM, AutoTokenizer

from omnistage import Request, SyncOrchestrator, TextDelta
from omnistage.workers.text import engine
from tests.support import SMOL, together

PROMPTS = [
    "The lighthouse keeper",
    "The lighthouse keeper counted the ships, one by one, until",
    "def fibonacci(n):",
    "Once upon a time, far beyond the mountains and the sea, there lived a very small dragon who",
    "Hi",
]
SHAPE = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
}
TINY = {  # architecture: its settings, and the mode that it should get
    "Qwen3": (SHAPE, "packed"),
    "Mistral": (SHAPE | {"sliding_window": 4}, "packed"),
    "Gemma": (SHAPE, "packed"),
    "Gemma2": (SHAPE | {"sliding_window": 4, "attn_logit_softcapping": 2.0}, "packed"),
    "Gemma3Text": (
        SHAPE | {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]},
        "packed",
    ),
    "Mamba": ({"hidden_size": 32, "num_hidden_layers": 2, "state_size": 4}, "layers"),
    "RecurrentGemma": (SHAPE | {"num_hidden_layers": 3, "lru_width": 32}, "linear"),
    "Bloom": ({"hidden_size": 32, "n_layer": 2, "n_head": 4}, "linear"),
}


FULL_VOCAB = 49152
SMALL_VOCAB = 4096  # loads and samples ten times as fast, but splits more words
_SAVED = tempfile.TemporaryDirectory()  # removed when the session ends
_TOKENIZERS = {}


def load_tokenizer(name):
    """Load each distinct tokenizer once per session. Callers must not modify the result."""
    key = name
    if files := [*sorted(Path(name).glob("tokenizer*")), *Path(name).glob("chat_template*")]:
        kind = json.loads(Path(name, "config.json").read_text())["model_type"]  # picks the class
        key = kind, *(file.read_bytes() for file in files)
    if key not in _TOKENIZERS:
        _TOKENIZERS[key] = AutoTokenizer.from_pretrained(name)
    return _TOKENIZERS[key]


@functools.cache
def tokenizer_folder(vocab_size):
    """Return a folder with SmolLM2's tokenizer, cut down to its first `vocab_size` tokens."""
    folder = Path(_SAVED.name, str(vocab_size))
    load_tokenizer(SMOL).save_pretrained(folder)
    if vocab_size < FULL_VOCAB:
        whole = json.loads((folder / "tokenizer.json").read_text())
        bpe = whole["model"]
        bpe["vocab"] = {token: id for token, id in bpe["vocab"].items() if id < vocab_size}
        bpe["merges"] = [pair for pair in bpe["merges"] if "".join(pair) in bpe["vocab"]]
        (folder / "tokenizer.json").write_text(json.dumps(whole))
    return folder


def save_tiny(name, folder, edit=None, vocab_size=FULL_VOCAB):
    """Save the `TINY` model `name` with SmolLM2's tokenizer. `edit` may change the model first."""
    ids = {"vocab_size": vocab_size, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 2}
    config = getattr(transformers, f"{name}Config")(
        **TINY[name][0], **ids, tie_word_embeddings=False
    )
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config)
    for weight in model.parameters():  # large enough that every input shows in the output
        weight.data += 0.3 * torch.randn_like(weight)
    if edit:
        edit(model)
    model.save_pretrained(folder)
    for file in tokenizer_folder(vocab_size).iterdir():
        shutil.copy(file, folder)
    return str(folder)


class Stock:
    """A model and its tokenizer in plain transformers: the source of expected values."""

    def __init__(self, name):
        self.tokenizer = load_tokenizer(name)
        self.model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)

    def greedy(self, text, count, **options):
        given = self.tokenizer(text, return_tensors="pt")
        # RecurrentGemma would start a prompt of one token from the last call's state.
        stateful = self.model.config.model_type == "recurrent_gemma"
        model = copy.deepcopy(self.model) if stateful else self.model
        made = model.generate(**given, max_new_tokens=count, do_sample=False, **options)
        return made[0, given.input_ids.shape[1] :].tolist()

    def chat(self, messages):
        return self.tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, tokenize=False
        )


def serve(model, **options):
    return SyncOrchestrator({"stages": {"w": {"type": "text", "model": model, **options}}})


def ask(prompt, seed=None, **params):
    return Request(prompt, seed, {"w": {"raw": isinstance(prompt, str), **params}})


def answers(omni, *requests):
    return [each if isinstance(each, Exception) else each["w"] for each in together(omni, requests)]


def streamed(omni, request):
    with omni.stream(request.inputs, seed=request.seed, params=request.params) as events:
        *rest, result = events
    return [event.text for event in rest if isinstance(event, TextDelta)], result["w"]


def crash_at(monkeypatch, step):
    """Make an inline stage die at its `step`th sampling. Return a list that grows with each."""
    stock, calls = engine.sample, []

    def sample(*args):
        calls.append(None)
        if len(calls) == step:
            raise SystemExit
        return stock(*args)

    monkeypatch.setattr(engine, "sample", sample)
    return calls


def check_greedy_output(omni, stock, mode, counts):
    """`omni` has four batch slots, and the second of the five `counts` ends first."""
    expected = [stock.greedy(prompt, count) for prompt, count in zip(PROMPTS, counts, strict=True)]
    assert len({token for tokens in expected for token in tokens}) > 20
    requests = [
        ask(prompt, max_tokens=count) for prompt, count in zip(PROMPTS, counts, strict=True)
    ]
    assert omni.health()["w"][0].mode == mode
    results = together(omni, requests)  # the fifth joins when the second leaves
    assert [result["w"].token_ids for result in results] == expected
    assert {r.stats["w"].largest_batch for r in results} == {4}
    for request, tokens in zip(requests[:2], expected, strict=False):
        (alone,) = answers(omni, request)
        assert alone.token_ids == tokens
        assert alone.text == stock.tokenizer.decode(tokens, skip_special_tokens=True)
    (endless,) = answers(omni, ask("Hi", max_tokens=4, ignore_eos=True, logit_bias={2: 100}))
    assert endless.token_ids == [2] * 4
    (chosen,) = answers(omni, ask("Hi", choices=["the long way round", "a short cut"]))
    assert chosen.text in ("the long way round", "a short cut")
