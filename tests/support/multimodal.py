"""Tiny random vision-language models, and their stock outputs."""

import torch
import transformers as hf

from tests.support.text import SHAPE, SMALL_VOCAB, tokenizer_folder

IDS = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 2}


def saved(model, folder, *others, noise=0.3):
    for weight in model.parameters():  # large enough that every input shows in the output
        weight.data += noise * torch.randn_like(weight)
    for part in (model, *others):
        part.save_pretrained(folder)
    return model.eval()


TOWER = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "image_size": 32,
    "patch_size": 8,
}


def template(placeholder):
    return (
        "{% for m in messages %}{{ m.role }}: {% for p in m.content %}"
        f"{{{{ '{placeholder}' if p.type == 'image' else p.text }}}}"
        "{% endfor %}\n{% endfor %}{{ 'assistant:' if add_generation_prompt }}"
    )


def tokenizer_with(**special):
    folder = tokenizer_folder(SMALL_VOCAB)
    tokenizer = hf.AutoTokenizer.from_pretrained(folder, extra_special_tokens=special)
    return tokenizer, SHAPE | IDS | {"vocab_size": len(tokenizer) + 8}


def llava():
    tokenizer, text = tokenizer_with(image_token="<image>")
    pixels = hf.CLIPImageProcessorPil(size={"shortest_edge": 32}, crop_size=32)
    processor = hf.LlavaProcessor(
        pixels, tokenizer, 8, "default", template("<image>"), num_additional_image_tokens=1
    )
    return processor, hf.LlavaConfig(
        vision_config=hf.CLIPVisionConfig(**TOWER),
        text_config=hf.LlamaConfig(**text),
        image_token_index=tokenizer.image_token_id,
    )


def gemma3():
    """An image's tokens attend to one another both ways. It is a causal LM to transformers too."""
    tokenizer, text = tokenizer_with(image_token="<soft>", boi_token="<boi>", eoi_token="<eoi>")
    pixels = hf.Gemma3ImageProcessorPil(size={"height": 32, "width": 32})
    processor = hf.Gemma3Processor(pixels, tokenizer, template("<boi>"), image_seq_length=4)
    window = {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
    return processor, hf.Gemma3Config(
        text_config=text | window,
        vision_config=TOWER,
        mm_tokens_per_image=4,
        image_token_index=tokenizer.image_token_id,
    )


class Seeing:
    def __init__(self, model, processor):
        self.model, self.processor = model, processor

    @classmethod
    def tiny(cls, family, folder, **generation):
        processor, config = family()
        torch.manual_seed(0)
        model = hf.AutoModelForImageTextToText.from_config(config)
        model.generation_config.update(**generation)
        return cls(saved(model, folder, processor), processor)

    def given(self, messages):
        options = {"tokenize": True, "return_dict": True, "return_tensors": "pt"}
        return self.processor.apply_chat_template(messages, add_generation_prompt=True, **options)

    def greedy(self, messages, penalty=1.5):
        given = self.given(messages)
        made = self.model.generate(**given, max_new_tokens=10, repetition_penalty=float(penalty))
        return made[0, given["input_ids"].shape[1] :].tolist()
