"""Tiny random language models whose tokens are the words w0 to w63. They load in milliseconds."""

import random

import torch
import transformers as hf
from tokenizers import Tokenizer, models, pre_tokenizers

from omnistage import Request, SyncOrchestrator

SHAPE = {
    "vocab_size": 64,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "eos_token_id": 2,
    "pad_token_id": 2,
}
T5 = {"d_model": 32, "d_kv": 8, "d_ff": 64, "num_layers": 2, "num_heads": 4}


def words():
    tokenizer = Tokenizer(models.WordLevel({f"w{n}": n for n in range(64)}, unk_token="w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    return hf.PreTrainedTokenizerFast(tokenizer_object=tokenizer)


def tiny(kind="llama", maker=hf.AutoModelForCausalLM, **settings):
    if kind == "t5":
        maker = hf.AutoModelForSeq2SeqLM
        config = hf.T5Config(**T5, vocab_size=64, decoder_start_token_id=0)
    else:
        config = hf.AutoConfig.for_model(kind, **SHAPE | settings)
    torch.manual_seed(0)
    model = maker.from_config(config).eval().requires_grad_(False)
    for weight in model.parameters():  # large enough that every input shows in the output
        weight += 0.2 * torch.randn_like(weight)
    return model


def greedy(model, prompt, count):
    """Stock's next `count` tokens, with no end token."""
    ids = torch.tensor([prompt])
    settings = {"max_new_tokens": count, "do_sample": False, "eos_token_id": 2**30}
    return model.generate(ids, attention_mask=torch.ones_like(ids), **settings)[0, -count:].tolist()


def prompt_of(length, seed=0):
    return random.Random(seed).choices(range(3, 64), k=length)


def asking(prompt, count, priority=0, **params):
    params = {"w": {"max_tokens": count, "ignore_eos": True, **params}}
    return Request({"prompt": prompt}, 0, params, priority=priority)


def serving(model, folder, tokenizer=None, **options):
    """An orchestrator whose only stage, `w`, runs the model inline."""
    for part in (model, tokenizer or words()):
        part.save_pretrained(folder)
    stage = {"type": "text", "model": str(folder), "inline": True, "device": "cpu", **options}
    return SyncOrchestrator({"stages": {"w": stage}})
