"""Measures serving several adapters at once, and changing a running stage's weights."""

import operator
import random
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from diffusers import DiffusionPipeline
from peft import LoraConfig, get_peft_model_state_dict
from transformers import AutoModelForCausalLM, AutoTokenizer

from omnistage import Request, SyncOrchestrator
from training.landscapes import KINDS, caption

from .race import all_at_once, race, same_pictures
from .steps import PAINTER, PAINTER_DEFAULTS
from .text import MODEL

ADAPTERS = [*"abcdefgh"]
PICTURES = 32
DEFAULTS = PAINTER_DEFAULTS | {"num_inference_steps": 10}


def run_adapters(repeats: int, device: str) -> None:
    """Time shuffled requests for eight adapters, against the stock pipeline's `set_adapters`."""
    pipe = DiffusionPipeline.from_pretrained(PAINTER).to(device)
    pipe.set_progress_bar_config(disable=True)
    names = random.Random(0).sample(ADAPTERS * (PICTURES // len(ADAPTERS)), PICTURES)
    prompts = [caption(*KINDS[seed % len(KINDS)]) for seed in range(PICTURES)]

    def paint(seeds: list[int]) -> dict[int, Any]:
        pipe.set_adapters(names[seeds[0]])
        generators = [torch.Generator().manual_seed(seed) for seed in seeds]
        made = pipe([prompts[seed] for seed in seeds], generator=generators, **DEFAULTS)
        return dict(zip(seeds, made.images, strict=True))

    def in_turn(_: int) -> list[Any]:
        return [paint([seed])[seed] for seed in range(PICTURES)]

    def by_adapter(_: int) -> list[Any]:
        images: dict[int, Any] = {}
        for name in ADAPTERS:
            images |= paint([seed for seed in range(PICTURES) if names[seed] == name])
        return [images[seed] for seed in range(PICTURES)]

    def served(_: int, loras: list[str] = names) -> list[Any]:
        requests = [Request(prompts[i], i, {"p": {"lora": loras[i]}}) for i in range(PICTURES)]
        return [result["p"].images[0] for result in all_at_once(omni, requests)]

    def same_where_shared(one: list[Any], mixed: list[Any]) -> bool:
        shared = [i for i, name in enumerate(names) if name == names[0]]
        return same_pictures([one[i] for i in shared], [mixed[i] for i in shared])

    stage = {"type": "diffusion", "model": PAINTER, "device": device, "dtype": "float32"}
    options = {"defaults": DEFAULTS, "max_batch_size": PICTURES}
    with SyncOrchestrator({"stages": {"p": stage | options}}) as omni, TemporaryDirectory() as root:
        torch.manual_seed(0)
        layers = ["to_q", "to_k", "to_v", "to_out.0"]
        for name in ADAPTERS:
            config = LoraConfig(r=8, lora_alpha=8, target_modules=layers, init_lora_weights=False)
            pipe.transformer.add_adapter(config, name)
            weights = get_peft_model_state_dict(pipe.transformer, adapter_name=name)
            pipe.save_lora_weights(Path(root, name), transformer_lora_layers=weights)
            omni.add_lora("p", name, Path(root, name))
        contenders = {"one at a time": in_turn, "static batches": by_adapter, "omnistage": served}
        work = f"Toy, {PICTURES} pictures with {len(ADAPTERS)} adapters"
        race(work, dict(contenders), same_pictures, repeats)
        with_one = partial(served, loras=names[:1] * PICTURES)
        race(
            work,
            {"omnistage, one adapter": with_one, "omnistage": served},
            same_where_shared,
            repeats,
        )


def run_weights(repeats: int, device: str) -> None:
    """Time each way from a trainer's new weights to the first answer that uses them."""
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).to(device)
    norm = model.model.norm.weight.data
    stock = norm.clone()

    def trained(round: int) -> Any:
        """Change the weights enough that the last round's would give another answer."""
        norm.copy_(stock.roll(round + 1) * (-1) ** round)
        return model

    def restart(round: int) -> None:
        trained(round).save_pretrained(Path(root, "restart"))
        pipelines[restart].restart("w")

    def update(round: int) -> None:
        pipelines[update].update_weights("w", trained(round).state_dict())

    def with_sleep(round: int) -> None:
        pipelines[with_sleep].sleep("w", level=2)
        pipelines[with_sleep].update_weights("w", trained(round).state_dict())
        pipelines[with_sleep].wake_up("w")

    def answer(change: Callable[[int], None], round: int) -> list[int]:
        change(round)
        return list(pipelines[change].generate("The harbour at night")["w"].token_ids)

    def pipeline(folder: Path) -> SyncOrchestrator:
        for part in (model, AutoTokenizer.from_pretrained(MODEL)):
            part.save_pretrained(folder)
        stage = {"type": "text", "model": str(folder), "device": device, "dtype": "float32"}
        defaults = {"raw": True, "temperature": 0, "max_tokens": 2}
        return SyncOrchestrator({"stages": {"w": stage | {"defaults": defaults}}})

    changes: dict[str, Callable[[int], None]] = {
        "save and restart": restart,
        "update_weights": update,
        "sleep, update_weights, wake_up": with_sleep,
    }
    with TemporaryDirectory() as root, ExitStack() as stack:
        pipelines = {
            change: stack.enter_context(pipeline(Path(root, change.__name__)))
            for change in changes.values()
        }
        contenders = {name: partial(answer, change) for name, change in changes.items()}
        race("New weights for SmolLM2", dict(contenders), operator.eq, repeats)

        print("\n| Sleep level | Freed, MB | Still held, MB |\n|---|---|---|")
        for level in (1, 2):
            (ack,) = pipelines[with_sleep].sleep("w", level)
            print(f"| {level} | {ack.freed_bytes / 1e6:.0f} | {ack.held_bytes / 1e6:.0f} |")
            pipelines[with_sleep].wake_up("w")
