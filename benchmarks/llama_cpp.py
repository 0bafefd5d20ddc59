"""Finds llama.cpp's programs, and writes a GGUF for it from a transformers model."""

import json
import shutil
from pathlib import Path
from typing import Any

import gguf

# The Makefile installs a generic server for the tests, and compiles the benchmarks' peer.
INSTALLED = Path(__file__).parents[1] / ".venv/programs/bin/llama-server"
NATIVE = Path(__file__).parents[1] / ".venv/llama.cpp-native/build/bin"


def server_program() -> str:
    if program := shutil.which("llama-server") or shutil.which(INSTALLED):
        return program
    raise FileNotFoundError("llama-server is not on PATH; `make test-system` installs it")


def native_program(name: str) -> str:
    if program := shutil.which(NATIVE / name):
        return program
    raise FileNotFoundError(f"{name} is not in {NATIVE}; `make bench-peers` compiles it")


def write_gguf(
    model: Any, tokenizer: Any, path: Path, kind: Any = gguf.GGMLQuantizationType.F32
) -> None:
    """Write a Llama that has plain RoPE and SmolLM's byte-level tokenizer. Matrices get `kind`."""
    config = model.config
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_file_type(gguf.LlamaFileType.ALL_F32)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])

    ids = range(config.vocab_size)
    special = tokenizer.added_tokens_decoder
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokenizer.convert_ids_to_tokens(list(ids)))
    writer.add_token_types(
        [gguf.TokenType.CONTROL if id in special else gguf.TokenType.NORMAL for id in ids]
    )
    writer.add_token_merges([" ".join(pair) for pair in merges])
    writer.add_bos_token_id(tokenizer.bos_token_id)
    writer.add_eos_token_id(tokenizer.eos_token_id)
    writer.add_add_bos_token(False)
    writer.add_chat_template(tokenizer.chat_template)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, parameter in model.named_parameters():  # a tied head is left out, as llama.cpp wants
        weight = parameter.detach().float().numpy()
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            # transformers rotates a head's two halves against each other; llama.cpp, neighbours.
            halves = weight.reshape(-1, 2, config.head_dim // 2, config.hidden_size)
            weight = halves.swapaxes(1, 2).reshape(weight.shape)
        own = kind if weight.ndim == 2 else gguf.GGMLQuantizationType.F32
        stored = names.get_name(name, try_suffixes=[".weight"])
        writer.add_tensor(stored, gguf.quantize(weight, own), raw_dtype=own)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
