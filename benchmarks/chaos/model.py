"""Writes a tiny Llama with random weights, whose words are `w0`, `w1` and so on.

numpy makes the weights, because importing torch would swamp the memory that a chaos run measures.
"""

import json
import random
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, models, pre_tokenizers

WORDS, WIDTH = 128, 32
TOKEN_BYTES = 2 * WIDTH * 4  # A key and a value in float32, for the one layer.
CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": WORDS + 1,  # The last token is for padding.
    "hidden_size": WIDTH,
    "intermediate_size": WIDTH,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "bos_token_id": None,
    "eos_token_id": None,  # Every answer has its `max_tokens`.
}
TOKENIZER_CONFIG = {
    "tokenizer_class": "PreTrainedTokenizerFast",
    "pad_token": "<pad>",
    "chat_template": "{% for message in messages %}{{ message.content }} {% endfor %}",
}


def save_model(folder: Path) -> str:
    """Save the model and its tokenizer, and return the folder's path."""
    draws = np.random.default_rng(0)
    projections = [f"self_attn.{n}" for n in "qkvo"] + ["mlp.gate", "mlp.up", "mlp.down"]
    rows = {f"model.layers.0.{name}_proj": WIDTH for name in projections}
    rows |= {"model.embed_tokens": WORDS + 1, "lm_head": WORDS + 1}
    # The weights are large enough that every word of a prompt shows in the answer.
    weights = {name: draws.normal(0, 0.25, (count, WIDTH)) for name, count in rows.items()}
    for name in ("norm", "layers.0.input_layernorm", "layers.0.post_attention_layernorm"):
        weights[f"model.{name}"] = np.ones(WIDTH)
    weights["lm_head"][WORDS] = 0  # So that no greedy answer has the padding token.
    folder.mkdir()
    tensors = {f"{name}.weight": each.astype(np.float32) for name, each in weights.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    words = Tokenizer(models.WordLevel({f"w{n}": n for n in range(WORDS)}, "w0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    words.save(str(folder / "tokenizer.json"))
    (folder / "config.json").write_text(json.dumps(CONFIG))
    (folder / "tokenizer_config.json").write_text(json.dumps(TOKENIZER_CONFIG))
    return str(folder)


def random_words(draws: random.Random, least: int, most: int) -> str:
    return " ".join(f"w{draws.randrange(WORDS)}" for _ in range(draws.randint(least, most)))
