"""Teaches the embedded painter to prefer warm skies, with Flow-GRPO.

A stage makes the rollouts, sleeps while this process trains, and wakes with the new weights.
"""

import argparse
from importlib.resources import files

import numpy as np
import torch
from diffusers import FluxPipeline
from PIL import Image
from torch import Tensor

from omnistage import SyncOrchestrator, Trajectory

PAINTER = str(files("omnistage.stage_configs") / "painter")
PROMPT = "sky over mountains"  # names no time of day, so the painter is free to choose one
REQUEST = {"num_inference_steps": 3, "height": 64, "width": 64, "max_sequence_length": 8}
NOISE_LEVEL = 0.7
GROUP = 16
MINIBATCH = 8
CLIP = 1e-3  # far below PPO's 0.2, because a log-probability is a mean over 2,048 elements


def reward(image: Image.Image) -> float:
    """Return red minus blue in the upper half, from -1 to 1."""
    red, _, blue = np.asarray(image)[: image.height // 2].mean(axis=(0, 1)) / 255
    return float(red - blue)


class Trainer:
    """Holds the copy of the transformer that learns."""

    def __init__(self, learning_rate: float) -> None:
        pipe = FluxPipeline.from_pretrained(PAINTER)
        self.model = pipe.transformer
        self.optimizer = torch.optim.Adam(self.model.parameters(), learning_rate, fused=True)
        with torch.no_grad():
            self.text, self.pooled, self.text_ids = pipe.encode_prompt(
                PROMPT, max_sequence_length=REQUEST["max_sequence_length"]
            )
        side = REQUEST["height"] // (2 * pipe.vae_scale_factor)  # Flux packs 2 x 2 latents
        self.image_ids = pipe._prepare_latent_image_ids(1, side, side, "cpu", torch.float32)

    def log_probs(self, rollouts: list[Trajectory]) -> Tensor:
        """Return each step's log-probability under the current weights."""
        latents = torch.stack([each.latents for each in rollouts])
        x, following = latents[:, :-1], latents[:, 1:]
        timesteps = torch.cat([each.timesteps for each in rollouts])
        v = self.model(
            hidden_states=x.flatten(0, 1),
            timestep=timesteps / 1000,
            encoder_hidden_states=self.text.expand(len(timesteps), -1, -1),
            pooled_projections=self.pooled.expand(len(timesteps), -1),
            img_ids=self.image_ids,
            txt_ids=self.text_ids,
        ).sample.view_as(x)
        sigmas = rollouts[0].sigmas[:, None, None]
        t, dt = sigmas[:-1], sigmas.diff(dim=0)
        variance = NOISE_LEVEL**2 * t / (1 - torch.where(t < 1, t, sigmas[1]))
        mean = x + dt * (v + variance / (2 * t) * (x + (1 - t) * v))
        step = torch.distributions.Normal(mean, (variance * -dt).sqrt())
        return step.log_prob(following).mean(dim=(2, 3))

    def learn(self, rollouts: list[Trajectory], rewards: Tensor) -> None:
        """Make one pass over a group, with one step of the optimizer for each minibatch."""
        advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-4)
        for start in range(0, len(rollouts), MINIBATCH):
            batch = rollouts[start : start + MINIBATCH]
            advantage = advantages[start : start + MINIBATCH, None]
            ratio = (self.log_probs(batch) - torch.stack([each.log_probs for each in batch])).exp()
            # Until the first step both sides have the same weights, so they have to agree.
            if start == 0 and (ratio - 1).abs().max() > CLIP / 100:
                raise RuntimeError("the stage and the trainer disagree on the log-probabilities")
            clipped = ratio.clamp(1 - CLIP, 1 + CLIP)
            self.optimizer.zero_grad()
            (-torch.minimum(ratio * advantage, clipped * advantage).mean()).backward()
            self.optimizer.step()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--rounds", type=int, default=12)
    parser.add_argument("--learning-rate", type=float, default=2e-4)
    args = parser.parse_args()

    seeds = np.random.default_rng(args.seed)
    trainer = Trainer(args.learning_rate)
    stage = {"type": "diffusion", "model": PAINTER, "defaults": REQUEST}
    sampling = {"n": GROUP, "sde_noise_level": NOISE_LEVEL, "return_trajectory_latents": True}
    with SyncOrchestrator({"stages": {"painter": stage}}) as omni:
        for number in range(1, args.rounds + 1):
            seed = int(seeds.integers(2**31))
            group = omni.generate(PROMPT, seed=seed, params={"painter": sampling})["painter"]
            rewards = torch.tensor([reward(image) for image in group.images])
            version = omni.health()["painter"][0].weight_version
            print(f"round {number}: weight version {version}, mean reward {rewards.mean():+.3f}")
            if number == args.rounds:
                break

            omni.sleep("painter", level=2)  # frees the stage's weights while the trainer works
            trainer.learn(group.trajectories, rewards)
            omni.update_weights("painter", trainer.model.state_dict(), component="transformer")
            omni.wake_up("painter")


if __name__ == "__main__":
    main()
