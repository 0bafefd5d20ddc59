"""The shipped configs, the quick start's quality checks, and the training of its painter."""

import inspect
import json
import re
import subprocess
import sys

import diffusers
import numpy as np
import pytest
from PIL import Image, ImageFilter

from omnistage import Request, SyncOrchestrator
from omnistage.orchestrator.config.loading import read_source, shipped_names
from omnistage.orchestrator.config.schema import load_config
from omnistage.stage_configs.quickstart import caption as in_painters_words
from omnistage.workers.model import linear
from tests.support import PAINTER, ROOT, distance, together
from tests.support.server import CHAT, serving, user
from training.landscapes import KINDS, caption, draw
from training.pixel_check import detail, read
from training.sentences import HELD_OUT, TUNING

QUICKSTART = read_source("quickstart").data["stages"]
MOST_MISTAKES = 21  # on the tuning sentences
# The sentences that the manual, the Makefile and the configs' comments give to this writer.
MANUAL = [
    ("a lighthouse under the stars", "night", "sea"),
    ("dunes at noon", "noon", "desert"),
    ("camels crossing the dunes at noon", "noon", "desert"),
    ("birds waking up in the oaks", "dawn", "forest"),
    ("snowy peaks at sunset", "sunset", "mountains"),
    ("a harbour, at dawn", "dawn", "sea"),
    ("a harbour at night", "night", "sea"),
    ("We sailed at first light.", "dawn", "sea"),
    ("By noon we rode camels.", "noon", "desert"),
    ("We slept in the pines.", "night", "forest"),
]
PIPELINES = {
    "quickstart": "FluxPipeline",
    "storyboard": "FluxPipeline",
    "best_of_n": "FluxPipeline",
    "refine": "FluxPipeline",
    "agent": "FluxPipeline",
    "qwen-sd-turbo": "StableDiffusionPipeline",
    "qwen-sdxl": "StableDiffusionXLPipeline",
    "qwen-flux-schnell": "FluxPipeline",
    "qwen-image": "QwenImagePipeline",
}


@pytest.mark.parametrize("name", shipped_names())
def test_a_shipped_config_is_valid_and_fits_its_pipeline(name):
    painter = load_config(name).stages.get("painter")
    assert (painter is not None) == (name in PIPELINES)
    if painter:
        taken = inspect.signature(getattr(diffusers, PIPELINES[name]).__call__).parameters
        assert {*painter.defaults, *painter.edges} <= {*taken, "n"}


def test_the_pixel_check_reads_drawings_and_refuses_other_things():
    assert [read(draw(*kind, seed=5)) for kind in KINDS] == KINDS
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8))
    assert read(noise) is None and read(draw("noon", "desert", 0).rotate(180)) is None
    blurred = draw("noon", "forest", 0).filter(ImageFilter.GaussianBlur(2))
    assert detail(blurred, ("noon", "forest")) < 0.5


def test_the_painter_is_small():
    assert sum(path.stat().st_size for path in PAINTER.rglob("*.safetensors")) <= 15 * 10**6


@pytest.mark.system
def test_the_quick_start_takes_the_fewest_steps_that_pass_the_picture_checks():
    steps = QUICKSTART["painter"]["defaults"]["num_inference_steps"]
    stage = {
        "type": "diffusion",
        "model": str(PAINTER),
        "defaults": QUICKSTART["painter"]["defaults"],
    }

    def quality(steps):
        params = {"p": {"num_inference_steps": steps}}
        kinds = KINDS * 10
        requests = [Request(caption(*kind), seed, params) for seed, kind in enumerate(kinds)]
        images = [result["p"].images[0] for result in together(omni, requests)]
        assert min(distance(image, images[0]) for image in images[16::16]) > 20  # seeds matter
        found = np.mean([read(image) == kind for image, kind in zip(images, kinds, strict=True)])
        return found, np.mean(list(map(detail, images, kinds)))

    with SyncOrchestrator({"stages": {"p": stage}}) as omni:
        found, sharpness = quality(steps)
        assert found >= 0.9 and sharpness >= 0.8
        assert quality(steps - 1)[1] < 0.8


@pytest.fixture(scope="module")
def writer():
    """The quick start's writer without its template, which `passes` fills in."""
    stage = QUICKSTART["writer"] | {"inline": True, "template": None}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(linear, "MAX_BYTES", 0)  # prepacking the weights is half of the start
        omni = SyncOrchestrator({"stages": {"writer": stage}})
        omni.start()
    yield omni
    omni.close()


def mistakes(omni, sentences, template=QUICKSTART["writer"]["template"]):
    """Return the sentences for which the writer's answer gives a wrong caption."""
    results = together(omni, [template.format(prompt=sentence) for sentence, _, _ in sentences])
    return [
        sentence
        for (sentence, *kind), result in zip(sentences, results, strict=True)
        if in_painters_words(result["writer"].text) != caption(*kind)
    ]


@pytest.mark.system
def test_the_writer_is_right_on_the_manuals_sentences_and_on_the_painters_own_captions(writer):
    captions = [(caption(*kind), *kind) for kind in KINDS]
    assert mistakes(writer, MANUAL + captions) == []


@pytest.mark.system
def test_the_writer_passes_its_check(writer):
    assert not {sentence for sentence, _, _ in TUNING} & {sentence for sentence, _, _ in HELD_OUT}
    assert len(mistakes(writer, TUNING)) <= MOST_MISTAKES
    assert len(mistakes(writer, HELD_OUT)) <= 8


@pytest.mark.system
def test_the_writer_needs_every_example_in_its_prompt(writer):
    lines = QUICKSTART["writer"]["template"].splitlines()
    for left_out in range(len(lines) - 1):
        shorter = "\n".join(lines[:left_out] + lines[left_out + 1 :])
        assert len(mistakes(writer, TUNING, shorter)) > MOST_MISTAKES


def test_the_writers_choices_cover_the_painters_captions_and_storyboard_allows_them_too():
    choices = QUICKSTART["writer"]["defaults"]["choices"]
    assert set(map(in_painters_words, choices)) == {caption(*kind) for kind in KINDS}
    storyboard = read_source("storyboard").data["stages"]["writer"]
    assert storyboard["template"] == QUICKSTART["writer"]["template"]
    assert all(re.fullmatch(storyboard["defaults"]["regex"], f" {each}") for each in choices)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("morning sky over sea", "dawn sky over sea"),
        ("blue sky over mountains", "noon sky over mountains"),
        ("Midnight in the DUNES, noon, sea", "night sky over desert"),
        ("a blue seal in the woods at dusk", "sunset sky over forest"),
    ],
)
def test_a_caption_has_the_texts_first_sky_and_terrain_in_the_painters_words(text, expected):
    assert in_painters_words(text) == expected


def test_a_text_without_a_terrain_gives_no_caption():
    with pytest.raises(ValueError, match="one of sea, desert, forest, mountains, got 'noon'"):
        in_painters_words("noon")


@pytest.mark.system
@pytest.mark.real_processes
def test_the_quick_start_batches_both_models_and_a_recorded_seed_recreates_a_picture(cli, tmp_path):
    def run(out, *arguments):
        shown = cli("run", "quickstart", "--out", out, *arguments)
        lines = (tmp_path / out / "manifest.jsonl").read_text().splitlines()
        return {r["inputs"]["prompt"]: r for r in map(json.loads, lines)}, shown

    def picture(out, record):
        (name,) = record["stages"]["painter"]["images"]
        return Image.open(tmp_path / out / name)

    wanted = {"a lighthouse under the stars": ("night", "sea")}
    wanted |= {f"{terrain} at {sky}": (sky, terrain) for sky, terrain in KINDS[::3]}
    records, _ = run("first", *wanted)
    assert {prompt: read(picture("first", r)) for prompt, r in records.items()} == wanted
    for stage in ("writer", "painter"):
        assert max(r["stages"][stage]["largest_batch"] for r in records.values()) > 1

    record = records[prompt := "a lighthouse under the stars"]
    written, painter = record["stages"]["writer"], record["stages"]["painter"]
    assert (written["text"], len(written["revision"])) == ("night sky over sea", 40)
    assert painter["params"]["guidance_scale"] == 3.5 and painter["seeds"] == [record["seed"]]
    inline = [f"--set={stage}.inline=true" for stage in QUICKSTART]
    again, shown = run("again", prompt, "--seed", record["seed"], *inline)
    assert distance(picture("again", again[prompt]), picture("first", record)) <= 1
    assert "writer: night sky over sea\npainter: 1/" in shown


@pytest.mark.system
def test_a_size_gives_the_same_pixels_as_in_python_and_resume_refuses_changed_weights(
    cli, tmp_path
):
    pipe = diffusers.DiffusionPipeline.from_pretrained(PAINTER)
    flags = [f"--set=model.defaults.{name}=32" for name in ("height", "width")]
    flags += ["--set=model.defaults.num_inference_steps=1", "--set=model.step_execution=false"]

    def run(*arguments, status=0):
        pipe.transformer.proj_out.bias.data += 1
        pipe.save_pretrained(tmp_path / "model")
        command = ["run", "model", "--out=out", "--set=model.inline=true"]
        return cli(*command, *flags, *arguments, status=status)

    run("a", "--seed=3")
    stage = {"type": "diffusion", "model": str(tmp_path / "model"), "inline": True}
    params = {"p": {"height": 32, "width": 32, "num_inference_steps": 1}}
    with SyncOrchestrator({"stages": {"p": stage | {"step_execution": False}}}) as omni:
        (image,) = omni.generate("a", seed=3, params=params)["p"].images
    (saved,) = (tmp_path / "out").glob("*.png")
    assert image.size == (32, 32) and distance(Image.open(saved), image) <= 1
    assert "the model has changed" in run("a", "b", "--resume", status=2)


@pytest.mark.system
def test_training_is_seeded_and_goes_on_from_its_checkpoints(tmp_path):
    def train(out, checkpoints):
        sizes = ["--pictures=16", "--vae-steps=2", "--steps=3"]
        places = [f"--out={tmp_path / out}", f"--checkpoints={tmp_path / checkpoints}"]
        command = [sys.executable, "-m", "training.train_painter", *sizes, *places]
        output = subprocess.check_output(command, cwd=ROOT, text=True)
        return [
            path.read_bytes() for path in sorted((tmp_path / out).rglob("*.safetensors"))
        ], output

    (first, log), (second, _), (resumed, silence) = (
        train("a", "x"),
        train("b", "y"),
        train("c", "x"),
    )
    assert len(first) == 4 and first == second == resumed
    assert "loss" in log and "loss" not in silence


@pytest.mark.system
@pytest.mark.parametrize("name", ["quickstart", "storyboard"])
def test_a_chats_history_reaches_a_raw_writer_whatever_the_client_sends_with_it(name):
    tools = [{"type": "function", "function": {"name": "search"}}]
    with serving(name) as server:

        def ask(messages):
            body = {"messages": messages, "modalities": ["text", "image"], "tools": tools}
            return server.http.post(CHAT, json=body).raise_for_status().json()

        alone = ask(user("dunes at noon"))
        earlier = [*user("a lighthouse"), ask(user("a lighthouse"))["choices"][0]["message"]]
        second = ask([*earlier, *user("dunes at noon")])
    assert " sky over " in second["choices"][0]["message"]["content"][-1]["text"]
    assert second["usage"]["prompt_tokens"] > alone["usage"]["prompt_tokens"] + 4
    assert "earlier answers' pictures" in second["warnings"][0]
    assert "tools: none can be called" in second["warnings"][1]
