"""peft adapters for the tiny text models, and the tokens that stock peft gives with them."""

import warnings

import torch
from peft import LoraConfig, PeftModel, get_peft_model

from tests.support.text import PROMPTS, Stock, answers, ask, serve

GREEDY = {"max_tokens": 10, "temperature": 0, "ignore_eos": True}
KINDS = {
    "a": {"target_modules": ["q_proj", "v_proj"]},
    "b": {"target_modules": "all-linear", "use_rslora": True, "lora_dropout": 0.5},
    "c": {"target_modules": ["k_proj", "down_proj"], "use_dora": True},
    "embeddings": {"target_modules": ["embed_tokens"]},
    "head": {"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]},
}


def save_adapter(model, folder, seed=0, size=0.3, **config):
    adapted = get_peft_model(Stock(model).model, LoraConfig(r=4, lora_alpha=8, **config))
    torch.manual_seed(seed)
    for weight in adapted.parameters():
        if weight.requires_grad:
            weight.data += size * torch.randn_like(weight)
    with warnings.catch_warnings(action="ignore"):
        adapted.save_pretrained(folder)
    return folder


def expected(model, folders, scales, prompt):
    stock = Stock(model)
    folders = {f"style_{name}": folder for name, folder in folders.items()}  # peft needs long names
    scales = {f"style_{name}": scale for name, scale in scales.items()}
    for number, name in enumerate(scales):
        if number:
            stock.model.load_adapter(folders[name], name)
        else:
            stock.model = PeftModel.from_pretrained(stock.model, folders[name], name)
    if scales:
        stock.model.base_model.set_adapter(list(scales))
        for layer in stock.model.eval().modules():
            for name, scale in scales.items() if hasattr(layer, "set_scale") else ():
                layer.set_scale(name, scale)
    return stock.greedy(prompt, GREEDY["max_tokens"], eos_token_id=None)


def writer(model, **options):
    return serve(model, **{"inline": True, "defaults": GREEDY, "device": "cpu"} | options)


def tokens(omni, lora=None, prompt=PROMPTS[1]):
    (answer,) = answers(omni, ask(prompt, lora=lora))
    if isinstance(answer, Exception):
        raise answer
    return answer.token_ids
