"""Trains two LoRA styles for the embedded painter, then serves both at once from one stage.

The contact sheet has a row for each choice of adapters, and a column for each prompt.
"""

import argparse
from importlib.resources import files
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from diffusers import FluxPipeline
from peft import LoraConfig, get_peft_model_state_dict
from PIL import Image, ImageDraw, ImageOps

from omnistage import OmniError, Request, SyncOrchestrator

PAINTER = str(files("omnistage.stage_configs") / "painter")
SIZE = 64
REQUEST = {"num_inference_steps": 3, "height": SIZE, "width": SIZE, "max_sequence_length": 8}
SKIES = ["dawn", "noon", "sunset", "night"]
TERRAINS = ["sea", "desert", "forest", "mountains"]
CAPTIONS = [f"{sky} sky over {terrain}" for sky in SKIES for terrain in TERRAINS]
PROMPTS = ["dawn sky over mountains", "noon sky over forest", "sunset sky over sea"]
STYLES = {
    "sepia": {"black": "#281400", "mid": "#b07c40", "white": "#fff4d0"},
    "ice": {"black": "#001838", "mid": "#40a8d8", "white": "#f0ffff"},
}
ROWS = {
    "plain": {},
    "sepia": {"sepia": 1.0},
    "ice": {"ice": 1.0},
    "mixed": {"sepia": 0.5, "ice": 0.5},
}
TRAINING_STEPS = 60
BATCH = 4


def train(pipe: FluxPipeline, pictures: list[Image.Image], folder: Path) -> None:
    """Fit an adapter to one picture for each caption by flow matching, and save it."""
    model, vae = pipe.transformer, pipe.vae
    with torch.no_grad():
        text, pooled, text_ids = pipe.encode_prompt(
            CAPTIONS, max_sequence_length=REQUEST["max_sequence_length"]
        )
        latents = vae.encode(pipe.image_processor.preprocess(pictures)).latent_dist.mode()
    latents = (latents - vae.config.shift_factor) * vae.config.scaling_factor
    tokens, side = pipe._pack_latents(latents, *latents.shape), latents.shape[-1] // 2
    image_ids = pipe._prepare_latent_image_ids(1, side, side, "cpu", torch.float32)

    # With alpha equal to the rank, the file needs no metadata to load at the scale it learned at.
    layers = ["to_v", "to_out.0", "ff.net.2", "proj_mlp", "proj_out"]
    model.add_adapter(LoraConfig(r=8, lora_alpha=8, target_modules=layers))
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], 5e-3)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, TRAINING_STEPS)
    for _ in range(TRAINING_STEPS):
        rows = torch.randperm(len(tokens))[:BATCH]
        clean, noise = tokens[rows], torch.randn_like(tokens[rows])
        sigma = 0.5 + torch.rand(BATCH) / 2  # three-step sampling uses no lower sigma
        velocity = model(
            hidden_states=clean.lerp(noise, sigma[:, None, None]),
            timestep=sigma,
            encoder_hidden_states=text[rows],
            pooled_projections=pooled[rows],
            img_ids=image_ids,
            txt_ids=text_ids,
        ).sample
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(velocity, noise - clean).backward()
        optimizer.step()
        schedule.step()
    pipe.save_lora_weights(folder, transformer_lora_layers=get_peft_model_state_dict(model))
    pipe.unload_lora_weights()


def make_adapters(folder: Path) -> None:
    """Train each style on the painter's own pictures, recoloured."""
    torch.manual_seed(0)
    pipe = FluxPipeline.from_pretrained(PAINTER)
    pictures = pipe(CAPTIONS, **REQUEST).images
    greys = [ImageOps.autocontrast(picture.convert("L")) for picture in pictures]
    for name, colours in STYLES.items():
        train(pipe, [ImageOps.colorize(grey, **colours) for grey in greys], folder / name)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", nargs="?", type=Path, default=Path("out"), help="default: ./out")
    out = parser.parse_args().out
    out.mkdir(parents=True, exist_ok=True)

    sheet = Image.new("RGB", (SIZE * (1 + len(PROMPTS)), SIZE * len(ROWS)), "white")
    for row, label in enumerate(ROWS):
        ImageDraw.Draw(sheet).text((SIZE / 2, SIZE * (row + 0.5)), label, "black", anchor="mm")

    stage = {"type": "diffusion", "model": PAINTER, "defaults": REQUEST}
    with SyncOrchestrator({"stages": {"painter": stage}}) as omni:
        with TemporaryDirectory() as folder:  # add_lora keeps a copy of its own
            make_adapters(Path(folder))
            for name in STYLES:
                omni.add_lora("painter", name, Path(folder, name))

        # A column shares its seed, so its pictures differ only by their adapters.
        requests = [
            Request(prompt, seed=column, params={"painter": {"lora": scales}})
            for scales in ROWS.values()
            for column, prompt in enumerate(PROMPTS)
        ]
        with omni.generate_many(requests, concurrency=len(requests)) as outcomes:
            for index, outcome in outcomes:
                if isinstance(outcome, OmniError):
                    raise outcome
                row, column = divmod(index, len(PROMPTS))
                sheet.paste(outcome["painter"].images[0], (SIZE * (1 + column), SIZE * row))

    sheet.save(out / "lora_styles.png")
    print(f"saved {out / 'lora_styles.png'}")


if __name__ == "__main__":
    main()
