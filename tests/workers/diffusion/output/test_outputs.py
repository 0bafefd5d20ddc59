"""What a diffusion stage gives besides pictures. Expected values come from the stock pipeline."""

import functools
import io
import wave

import av
import numpy as np
import pytest
import torch
from diffusers import FluxPipeline, StableDiffusionPipeline
from PIL import Image

from omnistage import InvalidRequest, Preview
from tests.families import FAMILIES, TOLERANCE, gap, levels
from tests.support import PAINTER, distance, together
from tests.support.diffusion import SMALL, Stock, ask, saved_family, serve
from tests.support.painter import UNBATCHED
from training.pixel_check import read

pytestmark = pytest.mark.usefixtures("no_coder_trial")
PROMPT = "sunset sky over mountains"


@pytest.fixture(scope="module")
def stock():
    return Stock(PAINTER, SMALL)


@pytest.fixture(scope="module")
def painter():
    with serve(PAINTER, defaults=SMALL, rows_per_step=4, inline=True) as omni:
        yield omni


def plain(stock, seed=0, **arguments):
    generator = torch.Generator().manual_seed(seed)
    return stock.pipe(PROMPT, **SMALL | arguments, generator=generator).images[0]


def served(name):
    defaults = FAMILIES[name].defaults
    return serve(saved_family(name), defaults=defaults, inline=True, max_batch_size=1)


def streamed(omni, request):
    with omni.stream(request.inputs, seed=request.seed, params=request.params) as events:
        *others, result = events
    return [event for event in others if isinstance(event, Preview)], result


def test_previews_show_the_picture_early_and_leave_it_unchanged(painter, stock):
    previews, result = streamed(
        painter, ask(PROMPT, 4, num_inference_steps=9, n=2, preview_every=3)
    )
    stock.check(ask(PROMPT, 4, num_inference_steps=9, n=2), result)
    assert [(each.step, each.stage, len(each.images)) for each in previews] == [
        (3, "p", 2),
        (6, "p", 2),
    ]
    finals = [levels(image.resize((32, 32), Image.Resampling.BOX)) for image in result["p"].images]
    for own, other in ((0, 1), (1, 0)):
        early, late = (levels(each.images[own]) for each in previews)
        assert np.abs(early - finals[own]).mean() < 20  # pure noise is 70 away
        assert np.abs(late - finals[own]).mean() < np.abs(late - finals[other]).mean()
    assert read(previews[0].images[0].resize((64, 64)))[0] == "sunset"


def test_previews_take_no_extra_forward_and_are_dropped_while_nobody_reads(monkeypatch):
    from diffusers import FluxTransformer2DModel

    stock, forwards = FluxTransformer2DModel.forward, []

    @functools.wraps(stock)
    def forward(self, **arguments):
        forwards.append(1)
        return stock(self, **arguments)

    monkeypatch.setattr(FluxTransformer2DModel, "forward", forward)
    monkeypatch.setattr("omnistage.workers.runtime.outlet.STREAM_WINDOW", 5 * 2**14)
    with serve(PAINTER, defaults=SMALL, step_execution=False, inline=True) as omni:
        previews, _ = streamed(omni, ask(PROMPT, 0, num_inference_steps=12, preview_every=1))
    assert [each.step for each in previews] == [1, 2, 3, 4, 5] and len(forwards) == 12


def test_latents_come_out_and_go_in(painter, stock):
    noise = torch.randn(1, 64, 32, generator=torch.Generator().manual_seed(9))
    both, bare = together(
        painter,
        [
            ask({"prompt": PROMPT, "latents": noise}, 0, return_latents=True),
            ask({"prompt": PROMPT, "latents": noise}, 0, output_type="latent"),
        ],
    )
    expected = plain(stock, latents=noise, output_type="latent")
    torch.testing.assert_close(both["p"].latents, [expected], atol=1e-4, rtol=0)
    torch.testing.assert_close(bare["p"].images, [expected], atol=1e-4, rtol=0)
    assert distance(both["p"].images[0], plain(stock, latents=noise)) <= 1


def test_a_trajectory_holds_the_stock_pipelines_every_step(painter, stock):
    seen = []

    def note(_, __, timestep, tensors):
        seen.append((timestep, tensors["latents"][0]))
        return {}

    image = plain(stock, 5, callback_on_step_end=note)
    result, _ = together(painter, [ask(PROMPT, 5, return_trajectory_decoded=True), ask("noon", 1)])
    (trajectory,) = result["p"].trajectories
    timesteps, latents = map(torch.stack, zip(*seen, strict=True))
    torch.testing.assert_close(trajectory.timesteps, timesteps)
    torch.testing.assert_close(trajectory.sigmas, stock.pipe.scheduler.sigmas)
    torch.testing.assert_close(trajectory.latents[1:], latents, atol=1e-4, rtol=0)
    assert distance(plain(stock, latents=trajectory.latents[:1]), image) <= 1
    assert trajectory.log_probs is None and len(trajectory.decoded) == 5
    gaps = [np.abs(levels(frame) - levels(image)).mean() for frame in trajectory.decoded]
    assert gaps == sorted(gaps, reverse=True) and distance(trajectory.decoded[-1], image) <= 1


def velocities(stock, trajectory):
    """Run the stock model on the trajectory's latents, as a trainer would."""
    text, pooled, text_ids = stock.pipe.encode_prompt(PROMPT, None, max_sequence_length=8)
    ids, count = FluxPipeline._prepare_latent_image_ids(1, 8, 8, "cpu", torch.float32), 6
    return stock.pipe.transformer(
        trajectory.latents[:-1],
        text.expand(count, -1, -1),
        pooled.expand(count, -1),
        trajectory.timesteps / 1000,
        ids,
        text_ids,
    ).sample.detach()


def test_log_probabilities_are_those_that_a_trainer_recomputes(painter, stock):
    wanted = {"num_inference_steps": 6, "return_trajectory_latents": True, "sde_noise_level": 0.7}
    pair, other = together(painter, [ask(PROMPT, 1, n=2, **wanted), ask("noon", 3)])
    (again,) = together(painter, [ask(PROMPT, 2, **wanted)])
    trajectory = pair["p"].trajectories[1]
    torch.testing.assert_close(
        trajectory.latents, again["p"].trajectories[0].latents, atol=1e-3, rtol=0
    )
    stock.check(ask("noon", 3), other)

    x, v = trajectory.latents[:-1], velocities(stock, trajectory)
    t, dt = trajectory.sigmas[:-1, None, None], trajectory.sigmas.diff()[:, None, None]
    noise = 0.7 * (t / (1 - t.clamp(max=trajectory.sigmas[1]))).sqrt()
    mean = x * (1 + noise**2 / (2 * t) * dt) + v * (1 + noise**2 * (1 - t) / (2 * t)) * dt
    law = torch.distributions.Normal(mean, noise * (-dt).sqrt())
    expected = law.log_prob(trajectory.latents[1:]).mean((1, 2))
    torch.testing.assert_close(trajectory.log_probs, expected, atol=1e-3, rtol=0)
    drawn = (trajectory.latents[1:] - law.mean) / law.stddev
    assert abs(drawn.std() - 1) < 0.03 and abs((drawn[0] * x[0]).mean()) < 0.1
    assert read(pair["p"].images[1]) == ("sunset", "mountains")


def test_a_schedulers_own_stochastic_sampling_is_scored_too(stock):
    config = {"stochastic_sampling": True}
    with serve(PAINTER, defaults=SMALL, scheduler_config=config, inline=True, **UNBATCHED) as omni:
        params = {"p": {"num_inference_steps": 6, "return_trajectory_latents": True}}
        (trajectory,) = omni.generate(PROMPT, params=params)["p"].trajectories
    sigmas = trajectory.sigmas[:, None, None]
    clean = (trajectory.latents[:-1] - sigmas[:-1] * velocities(stock, trajectory))[:-1]
    law = torch.distributions.Normal((1 - sigmas[1:-1]) * clean, sigmas[1:-1])
    expected = [*law.log_prob(trajectory.latents[1:-1]).mean((1, 2)).tolist(), 0]
    assert trajectory.log_probs.tolist() == pytest.approx(expected, abs=1e-3)


@pytest.mark.system
@pytest.mark.parametrize("name", [name for name in FAMILIES if name != "qwen-image-edit"])
def test_every_family_gives_previews_latents_and_decoded_trajectories(name):
    family = FAMILIES[name]
    wanted = {"return_latents": True, "return_trajectory_decoded": True}
    wanted["preview_every"] = None if family.output == "audio" else 1
    brief = {"num_inference_steps": 3}
    with served(name) as omni:
        previews, result = streamed(omni, family.request(0, **wanted | brief))
    pipe, output = family.build(), result["p"]
    expected = family.stock(pipe, family.request(0, **brief))
    (trajectory,) = output.trajectories
    assert gap(getattr(output, family.output)[0], expected) <= TOLERANCE
    assert gap(trajectory.decoded[-1], expected) <= TOLERANCE < gap(trajectory.decoded[0], expected)
    assert len(trajectory.latents) == len(trajectory.decoded) == len(trajectory.timesteps) + 1
    if name == "modular-wan":  # It has no `output_type: latent`.
        torch.testing.assert_close(output.latents, [trajectory.latents[-1]])
    elif hasattr(pipe, "vae"):
        latents = family.stock(pipe, family.request(0, output_type="latent", **brief))
        torch.testing.assert_close(output.latents, [latents], atol=1e-3, rtol=1e-4)
    assert not [warning for warning in result.warnings if "previews" in warning]
    assert all(isinstance(each.images[0], Image.Image) for each in previews)
    assert bool(previews) == (family.output != "audio")


def test_a_video_becomes_an_mp4_at_the_asked_rate():
    wan = FAMILIES["wan"]
    with served("wan") as omni:
        asked, default, latent = together(
            omni,
            [wan.request(0, fps=12), wan.request(0), wan.request(0, output_type="latent")],
        )
    with av.open(io.BytesIO(asked["p"].mp4())) as file:
        assert file.streams.video[0].average_rate == 12
        assert len(list(file.decode(video=0))) == len(asked["p"].video[0]) == 9
    assert default["p"].fps == 16
    with pytest.raises(ValueError, match="no decoded video"):
        latent["p"].mp4()


def test_audio_becomes_a_wav_at_the_models_rate_and_has_no_preview():
    family = FAMILIES["stable-audio"]
    with served("stable-audio") as omni:
        output = together(omni, [family.request(0)])[0]["p"]
        with pytest.raises(InvalidRequest, match="makes audio"):
            streamed(omni, family.request(0, preview_every=1))
        (refused,) = together(omni, [family.request(0, sde_noise_level=0.7)])
    assert "needs a flow-matching model" in str(refused)
    with wave.open(io.BytesIO(output.wav())) as file:
        assert file.getframerate() == family.build().vae.config.sampling_rate
        assert (file.getnchannels(), file.getnframes()) == output.audio[0].shape


def test_a_picture_has_no_frame_rate(painter):
    with pytest.raises(InvalidRequest, match="unknown argument 'fps'"):
        painter.generate(PROMPT, params={"p": {"fps": 8}})


def test_a_safety_checkers_verdict_is_reported_for_each_image(monkeypatch):
    verdicts = iter([False, True, False])

    def check(self, image, device, dtype):
        return image, [next(verdicts)]

    monkeypatch.setattr(StableDiffusionPipeline, "run_safety_checker", check)
    with served("sd") as omni:
        (result,) = together(omni, [FAMILIES["sd"].request(0, n=3)])
    assert result["p"].nsfw_content_detected == [False, True, False]
    assert result["p"].extra is None


def test_a_custom_pipelines_other_outputs_arrive(monkeypatch):
    call = FluxPipeline.__call__

    @functools.wraps(call)
    def with_more(self, **arguments):
        images = call(self, **arguments).images
        return {
            "images": images,
            "brightness": torch.tensor(levels(images).mean()),
            "odd": object(),
        }

    monkeypatch.setattr(FluxPipeline, "__call__", with_more)
    with serve(PAINTER, defaults=SMALL, inline=True, **UNBATCHED) as omni:
        result = omni.generate(PROMPT, params={"p": {"n": 2}})
    assert result["p"].extra == {"brightness": [levels(each).mean() for each in result["p"].images]}
    (warning,) = result.warnings
    assert "'odd' was left out" in warning


def test_time_is_booked_to_the_part_that_took_it(monkeypatch):
    """On a clock that only those parts move."""
    from diffusers import AutoencoderKL, FluxTransformer2DModel
    from transformers import CLIPTextModel, T5EncoderModel

    from omnistage.workers.diffusion import timings

    class Clock:
        now = 0

        @staticmethod
        def perf_counter():
            return Clock.now

    def taking(seconds, method):
        @functools.wraps(method)
        def slow(*args, **kwargs):
            Clock.now += seconds
            return method(*args, **kwargs)

        return slow

    monkeypatch.setattr(timings, "time", Clock)
    for kind, name, seconds in [
        (CLIPTextModel, "forward", 1),
        (T5EncoderModel, "forward", 2),
        (FluxTransformer2DModel, "forward", 10),
        (AutoencoderKL, "decode", 100),
    ]:
        monkeypatch.setattr(kind, name, taking(seconds, getattr(kind, name)))
    with serve(PAINTER, defaults=SMALL, rows_per_step=4, inline=True) as omni:
        one, two = together(omni, [ask(PROMPT, 0), ask(PROMPT, 0, n=2, num_inference_steps=7)])
    assert one.stats["p"].seconds == {"text_encoder": 3, "denoiser": 40, "decoder": 100}
    assert two.stats["p"].seconds == {"text_encoder": 6, "denoiser": 70, "decoder": 200}
