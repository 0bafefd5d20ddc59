"""Quantized text and task stages. The oracle is stock transformers on the same rounded weights."""

import copy

import gguf
import pytest
import torch
import transformers as hf
from torchao import quantization as ao

from benchmarks.llama_cpp import write_gguf
from omnistage import ConfigError, InvalidRequest, SyncOrchestrator
from omnistage.workers.model import quantize
from tests.support import together
from tests.support.text import SMALL_VOCAB, answers, tokenizer_folder
from tests.support.text_lora import save_adapter
from tests.support.text_models import asking, greedy, prompt_of, serving, tiny, words

WIDE = {"hidden_size": 128, "intermediate_size": 256}
PROMPTS = [prompt_of(9), prompt_of(20, 1)]


def rounded(model, bits):
    """Return a copy whose linear weights are rounded in groups of 32. The head keeps 8 bits."""
    model = copy.deepcopy(model)
    for layer in model.modules():
        if type(layer) is torch.nn.Linear and layer.in_features % 32 == 0:
            limit = 2 ** ((8 if layer is model.get_output_embeddings() else bits) - 1)
            groups = layer.weight.view(-1, 32)
            scales = (groups.gather(1, groups.abs().argmax(1, keepdim=True)) / -limit).half()
            levels = (groups / scales).round().clamp(-limit, limit - 1)
            layer.weight = torch.nn.Parameter((levels * scales).view_as(layer.weight))
    return model


def size(omni):
    return omni.health()["w"][0].ranks[0].weight_bytes


def check_batching_reuse_and_sleep(omni, expected):
    requests = [asking(prompt, 12) for prompt in PROMPTS]
    results = together(omni, requests)
    tokens = [result["w"].token_ids for result in results]
    assert tokens == (expected or tokens) and results[0].stats["w"].largest_batch == 2
    (turn,) = answers(omni, asking(PROMPTS[0] + tokens[0], 1))
    assert turn.usage.cached_tokens == len(PROMPTS[0]) + 11
    for level in (1, 2):
        omni.sleep("w", level)
        omni.wake_up("w")
        assert answers(omni, requests[1])[0].token_ids == tokens[1]


@pytest.mark.parametrize(("kind", "bits"), [("llama", 8), ("llama", 4), ("mamba", 4)])
def test_native_integers_equal_stock_on_the_rounded_weights(kind, bits, native_kernels, tmp_path):
    model = tiny(kind, **WIDE, time_step_rank=32)  # Mamba reads that layer's weight itself.
    reference = rounded(model, bits)
    with serving(model, tmp_path, quantization=f"int{bits}") as omni:
        assert size(omni) < 4 * model.num_parameters() * (bits + 6) / 32
        check_batching_reuse_and_sleep(omni, [greedy(reference, p, 12) for p in PROMPTS])


def test_native_fp8_is_within_its_rounding_of_the_whole_model(native_kernels, tmp_path):
    model = tiny(**WIDE, num_hidden_layers=1)
    with serving(model, tmp_path, quantization="fp8") as omni:
        assert size(omni) < 4 * model.num_parameters() / 2.5
        (read,) = answers(omni, asking(PROMPTS[1], 0, hidden_states=[-1]))
        check_batching_reuse_and_sleep(omni, None)
    expected = model.model(torch.tensor(PROMPTS[1:])).last_hidden_state
    assert 0.01 < (read.hidden_states[0] - expected).norm() / expected.norm() < 0.25


def test_an_adapter_applies_over_integers_and_an_update_of_them_is_refused(
    native_kernels, tmp_path
):
    model = tiny(**WIDE, tie_word_embeddings=True).bfloat16()
    with serving(model, tmp_path, quantization="int8") as omni:
        omni.add_lora(
            "w", "a", save_adapter(str(tmp_path), tmp_path / "a", target_modules=["v_proj"])
        )
        plain, adapted = answers(omni, asking(PROMPTS[0], 8), asking(PROMPTS[0], 8, lora="a"))
        for name in ("model.embed_tokens.weight", "model.layers.0.mlp.up_proj.weight"):
            with pytest.raises(InvalidRequest, match="is quantized"):
                omni.update_weights("w", {name: model.state_dict()[name]})
    reference = rounded(model.float(), 8)
    assert plain.token_ids == greedy(reference, PROMPTS[0], 8)
    reference.load_adapter(tmp_path / "a")
    assert adapted.token_ids == greedy(reference.eval(), PROMPTS[0], 8) != plain.token_ids


@pytest.mark.parametrize(
    ("given", "config"),
    [
        ("fp8", ao.Float8WeightOnlyConfig),
        ("int8", ao.Int8WeightOnlyConfig),
        ("int4", None),
        ({"backend": "torchao", "quant_type": "Int8WeightOnlyConfig"}, ao.Int8WeightOnlyConfig),
        pytest.param(
            {"backend": "bitsandbytes", "load_in_4bit": True}, None, marks=pytest.mark.system
        ),
    ],
    ids=str,
)
def test_other_back_ends_need_no_compiler(given, config, tmp_path, monkeypatch):
    monkeypatch.setattr(quantize, "library", lambda: None)
    model, expected = tiny(**WIDE), None
    if config:
        ao.quantize_((reference := copy.deepcopy(model)).model, config(set_inductor_config=False))
        expected = [greedy(reference, prompt, 12) for prompt in PROMPTS]
    with serving(model, tmp_path, quantization=given) as omni:
        assert size(omni) < 4 * model.num_parameters() / 2.5
        check_batching_reuse_and_sleep(omni, expected)


@pytest.mark.system
def test_a_checkpoint_that_is_already_quantized_runs_as_it_is(tmp_path):
    tiny(**WIDE).save_pretrained(tmp_path / "whole")
    config = hf.TorchAoConfig(ao.Int8WeightOnlyConfig(set_inductor_config=False))
    model = hf.AutoModelForCausalLM.from_pretrained(tmp_path / "whole", quantization_config=config)
    with serving(model, tmp_path) as omni:
        assert size(omni) < 4 * model.num_parameters() / 2.5
        check_batching_reuse_and_sleep(omni, [greedy(model, prompt, 12) for prompt in PROMPTS])
    with pytest.raises(ConfigError, match="already quantized"):
        serving(model, tmp_path, quantization="int8").start()


@pytest.mark.system
def test_a_gguf_file_equals_transformers_own_load_of_it(tmp_path):
    tokenizer = hf.AutoTokenizer.from_pretrained(tokenizer_folder(SMALL_VOCAB))
    model = tiny(**WIDE, vocab_size=SMALL_VOCAB, tie_word_embeddings=True)
    write_gguf(model, tokenizer, file := tmp_path / "tiny.gguf", gguf.GGMLQuantizationType.Q8_0)
    stock = hf.AutoModelForCausalLM.from_pretrained(tmp_path, gguf_file=file.name)
    stage = {"type": "text", "inline": True, "device": "cpu"}
    for own in (
        {"model": str(file)},
        {"model": str(tmp_path), "load_kwargs": {"gguf_file": file.name}},
    ):
        with SyncOrchestrator({"stages": {"w": stage | own}}) as omni:
            check_batching_reuse_and_sleep(omni, [greedy(stock, prompt, 12) for prompt in PROMPTS])
    assert SyncOrchestrator(str(file)).config.stages["model"].engine.endswith("TextEngine")
    for damaged in (file.read_bytes()[:-5000], b""):
        (other := tmp_path / "damaged.gguf").write_bytes(damaged)
        with pytest.raises(ConfigError, match=r"cannot read damaged\.gguf"):
            SyncOrchestrator({"stages": {"w": stage | {"model": str(other)}}}).start()


def test_a_task_stage_is_quantized_in_the_same_way(native_kernels, tmp_path):
    model = tiny("bert", hf.AutoModelForSequenceClassification, **WIDE)
    expected = hf.pipeline("text-classification", rounded(model, 4), tokenizer=words())("w5 w9")
    with serving(model, tmp_path, type="task", quantization="int4") as omni:
        assert size(omni) < 4 * model.num_parameters() / 2
        got = omni.generate("w5 w9")["w"].value
    assert got == [
        {"label": expected[0]["label"], "score": pytest.approx(expected[0]["score"], 1e-3)}
    ]


@pytest.mark.parametrize(
    ("options", "told"),
    [
        ({"quantization": "int5"}, "unknown quantization 'int5'"),
        ({"quantization": {"backend": "gptq"}}, "quantization.backend"),
        ({"quantization": {"backend": "torchao"}}, "needs the name of a `quant_type`"),
        ({"quantization": {"backend": "torchao", "quant_type": "Nope"}}, "quantization.quant_type"),
        ({"quantization": {"backend": "bitsandbytes"}}, "set `load_in_4bit`"),
        ({"quantization": "int8", "load_kwargs": {"device_map": "auto"}}, "not a `device_map`"),
        ({"quantization": "int8", "parallel": {"tensor": 2}, "inline": False}, "`parallel`"),
    ],
)
def test_a_quantization_that_cannot_apply_is_refused(options, told, tmp_path):
    with pytest.raises(ConfigError, match=told):
        serving(tiny(), tmp_path, **options).start()
