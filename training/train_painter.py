"""Trains the embedded painter, a stock FluxPipeline: first its VAE, then the rest.

    python -m training.train_painter

Seeded. Run it again after an interruption and it goes on from its last checkpoint.
"""

import argparse
import copy
import math
import string
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from diffusers import (
    AutoencoderKL,
    FlowMatchEulerDiscreteScheduler,
    FluxPipeline,
    FluxTransformer2DModel,
)
from tokenizers.pre_tokenizers import ByteLevel
from torch import Tensor, nn
from torch.nn.functional import l1_loss, mse_loss
from transformers import (
    CLIPTextConfig,
    CLIPTextModel,
    CLIPTokenizer,
    T5Config,
    T5EncoderModel,
    T5Tokenizer,
)

from .landscapes import KINDS, SIZE, SKY, TERRAIN, caption, draw

PICTURES = 8000
TEXT_LENGTH = 8
LATENT_CHANNELS = 8
WORDS = [*SKY, *TERRAIN, "sky", "over"]


def clip_tokenizer() -> Any:
    """Build a byte-level BPE with just the merges that make each caption word one token."""
    letters = sorted(ByteLevel.alphabet())
    tokens = [*letters, *(f"{letter}</w>" for letter in letters)]
    merges: list[tuple[str, str]] = []

    def build() -> Any:
        names = [*tokens, "<|startoftext|>", "<|endoftext|>"]
        vocab = {name: index for index, name in enumerate(names)}
        return CLIPTokenizer(vocab=vocab, merges=merges, model_max_length=TEXT_LENGTH)

    for word in WORDS:
        while len(pieces := build().tokenize(word)) > 1:
            merges.append((pieces[0], pieces[1]))
            tokens.append(pieces[0] + pieces[1])
    return build()


def build_pipeline() -> Any:
    clip = clip_tokenizer()
    pieces = [(name, 0.0) for name in ("<pad>", "</s>", "<unk>")]
    pieces += [(f"▁{word}", -1.0) for word in WORDS]
    pieces += [(letter, -5.0) for letter in "▁" + string.ascii_letters]
    t5 = T5Tokenizer(vocab=pieces, extra_ids=0, model_max_length=TEXT_LENGTH)
    clip_config = CLIPTextConfig(
        vocab_size=len(clip),
        hidden_size=32,
        intermediate_size=64,
        projection_dim=32,
        num_hidden_layers=1,
        num_attention_heads=2,
        max_position_embeddings=TEXT_LENGTH,
        bos_token_id=clip.bos_token_id,
        eos_token_id=clip.eos_token_id,
        pad_token_id=clip.pad_token_id,
    )
    t5_config = T5Config(
        vocab_size=len(t5),
        d_model=32,
        d_kv=16,
        d_ff=64,
        num_layers=1,
        num_heads=2,
        dropout_rate=0.0,
    )
    return FluxPipeline(
        scheduler=FlowMatchEulerDiscreteScheduler(shift=2.0),
        vae=AutoencoderKL(
            down_block_types=("DownEncoderBlock2D",) * 3,
            up_block_types=("UpDecoderBlock2D",) * 3,
            block_out_channels=(16, 24, 48),
            latent_channels=LATENT_CHANNELS,
            norm_num_groups=2,
            sample_size=SIZE,
            mid_block_add_attention=False,
            use_quant_conv=False,
            use_post_quant_conv=False,
        ),
        text_encoder=CLIPTextModel(clip_config),
        tokenizer=clip,
        text_encoder_2=T5EncoderModel(t5_config),
        tokenizer_2=t5,
        transformer=FluxTransformer2DModel(
            in_channels=4 * LATENT_CHANNELS,
            num_layers=2,
            num_single_layers=4,
            attention_head_dim=32,
            num_attention_heads=4,
            joint_attention_dim=32,
            pooled_projection_dim=32,
            axes_dims_rope=(4, 14, 14),
        ),
    )


def orthogonal(update: Tensor) -> Tensor:
    """Apply Muon's Newton-Schulz step.

    torch.optim.Muon takes no convolutions, and works in bfloat16, which most CPUs emulate slowly.
    """
    x = update.flatten(1)
    tall = x.shape[0] > x.shape[1]
    x = (x.T if tall else x) / (x.norm() + 1e-7)
    for _ in range(5):
        gram = x @ x.T
        x = 3.4445 * x + (-4.775 * gram + 2.0315 * gram @ gram) @ x
    return torch.reshape(x.T if tall else x, update.shape) * 0.2 * math.sqrt(max(x.shape))


def fit(
    model: nn.Module, loss: Callable[[int], Tensor], steps: int, rate: float, file: Path
) -> None:
    """Train with Muon for the hidden matrices and Adam for the rest, with checkpoints in `file`."""
    hidden = [
        weight
        for name, weight in model.named_parameters()
        if "block" in name and "norm" not in name and weight.ndim > 1
    ]
    rest = [weight for weight in model.parameters() if all(weight is not h for h in hidden)]
    adam = torch.optim.AdamW(rest, betas=(0.9, 0.98), weight_decay=0.0, fused=True)
    momenta = [torch.zeros_like(weight) for weight in hidden]
    first = 0
    if file.exists():
        first, weights, adam_state, momenta = torch.load(file)
        model.load_state_dict(weights)
        adam.load_state_dict(adam_state)
    began, recent = time.monotonic(), []
    for step in range(first, steps):
        torch.manual_seed(step)
        now = rate * min((step + 1) / 50, 1, (1 - step / steps) / 0.6)
        model.zero_grad()
        value = loss(step)
        torch.autograd.backward(value)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        adam.param_groups[0]["lr"] = now / 2
        adam.step()
        with torch.no_grad():
            for weight, momentum in zip(hidden, momenta, strict=True):
                if weight.grad is not None:
                    momentum.lerp_(weight.grad, 0.05)
                    weight.sub_(orthogonal(weight.grad.lerp(momentum, 0.95)), alpha=now)
        recent.append(value.item())
        if (step + 1) % 100 == 0 or step + 1 == steps:
            partial = file.with_suffix(".partial")
            torch.save((step + 1, model.state_dict(), adam.state_dict(), momenta), partial)
            partial.replace(file)
            seconds = time.monotonic() - began
            print(f"{file.stem} {step + 1}/{steps} loss {np.mean(recent):.4f} {seconds:.0f} s")
            recent.clear()


def train_vae(vae: Any, pictures: Tensor, steps: int, file: Path) -> Tensor:
    """Train the VAE, and return the pictures' latents, scaled to unit variance."""
    fast = copy.deepcopy(vae).to(memory_format=torch.channels_last)

    def loss(step: int) -> Tensor:
        batch = pictures[torch.randint(len(pictures), (4,))]
        latent = fast.encode(batch).latent_dist.mode()
        # Noise and a pull toward zero keep the latents smooth enough for a small denoiser.
        decoded = fast.decode(latent + 0.1 * torch.randn_like(latent)).sample
        edges = sum(l1_loss(decoded.diff(dim=d), batch.diff(dim=d)) for d in (2, 3))
        return l1_loss(decoded, batch) + edges + 3e-3 * torch.mean(latent**2)

    fit(fast, loss, steps, 4e-3, file)
    vae.load_state_dict(fast.state_dict())
    with torch.no_grad():
        latents = torch.cat([fast.encode(part).latent_dist.mode() for part in pictures.split(16)])
        # The variance was not trained: make it vanish, for pipelines that sample the posterior.
        vae.encoder.conv_out.weight[LATENT_CHANNELS:] = 0
        vae.encoder.conv_out.bias[LATENT_CHANNELS:] = -12
    shift, scale = latents.mean().item(), 1 / latents.std().item()
    vae.register_to_config(shift_factor=shift, scaling_factor=scale)
    return ((latents - shift) * scale).contiguous()


def train_denoiser(pipe: Any, latents: Tensor, steps: int, file: Path) -> None:
    """Train the transformer by flow matching, together with both text encoders."""
    tokens = pipe._pack_latents(latents, *latents.shape)
    side = latents.shape[-1] // 2
    image_ids = pipe._prepare_latent_image_ids(1, side, side, "cpu", torch.float32)
    captions = [*(caption(*kind) for kind in KINDS), ""]
    for name, weight in pipe.transformer.named_parameters():
        if "norm" in name and ".linear." in name:
            nn.init.zeros_(weight)  # each block starts as the identity

    def loss(step: int) -> Tensor:
        rows = torch.randint(len(tokens), (32,))
        kinds = torch.where(torch.rand(len(rows)) < 0.05, len(KINDS), rows % len(KINDS))
        text, pooled, text_ids = pipe.encode_prompt(captions, max_sequence_length=TEXT_LENGTH)
        clean, noise = tokens[rows], torch.randn_like(tokens[rows])
        sigma = torch.sigmoid(0.8 + 1.3 * torch.randn(len(rows)))
        velocity = pipe.transformer(
            hidden_states=clean.lerp(noise, sigma[:, None, None]),
            encoder_hidden_states=text[kinds],
            pooled_projections=pooled[kinds],
            timestep=sigma,
            img_ids=image_ids,
            txt_ids=text_ids,
        ).sample
        return mse_loss(velocity, noise - clean)

    parts = nn.ModuleList([pipe.transformer, pipe.text_encoder, pipe.text_encoder_2])
    fit(parts, loss, steps, 3e-3, file)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("stage_configs/painter"))
    parser.add_argument("--checkpoints", type=Path, default=Path("checkpoints"))
    parser.add_argument("--pictures", type=int, default=PICTURES)
    parser.add_argument("--vae-steps", type=int, default=5000)
    parser.add_argument("--steps", type=int, default=6000)
    args = parser.parse_args()
    args.checkpoints.mkdir(parents=True, exist_ok=True)

    torch.manual_seed(0)
    pipe = build_pipeline()
    drawn = [np.asarray(draw(*KINDS[seed % len(KINDS)], seed)) for seed in range(args.pictures)]
    pictures = torch.from_numpy(np.stack(drawn)).permute(0, 3, 1, 2) / 127.5 - 1
    latents = train_vae(pipe.vae, pictures, args.vae_steps, args.checkpoints / "vae.pt")
    train_denoiser(pipe, latents, args.steps, args.checkpoints / "denoiser.pt")
    pipe.save_pretrained(args.out)


if __name__ == "__main__":
    main()
