"""The image routes and the admin routes, against stock diffusers."""

import io
import json
import subprocess
import sys
from pathlib import Path

import httpx2
import openai
import pytest
import torch
from diffusers import FluxPipeline
from PIL import Image
from safetensors.torch import save_file

from omnistage import SyncOrchestrator
from tests import families
from tests.support import PAINTER, distance, eventually, lora_files
from tests.support.diffusion import without_coder_trial
from tests.support.server import (
    embedded,
    events,
    picture,
    png,
    refusal,
    step,
    unanswered,
    url_of,
    user,
)

PAINT = "/v1/images/generations"
DEFAULTS = {"num_inference_steps": 3, "height": 64, "width": 64, "max_sequence_length": 8}
DIFFUSION = {"type": "diffusion", "model": str(PAINTER), "device": "cpu", "inline": True}
CONFIG = {
    "stages": {
        "rewrite": step("rewrite", inline=False, inputs={"idea": "request.prompt"}),
        "p": DIFFUSION | {"inputs": {"prompt": "rewrite.value"}, "defaults": DEFAULTS},
    }
}
CAPTION = "night sky over sea"


@pytest.fixture(scope="module")
def server():
    with without_coder_trial(), embedded(CONFIG, admin_key="root") as running:
        yield running


@pytest.fixture(scope="module")
def pipe():
    return FluxPipeline.from_pretrained(PAINTER, dtype=torch.float32)


def stock(pipe, seed=7, **arguments):
    generator = torch.Generator("cpu").manual_seed(seed)
    return pipe(CAPTION, generator=generator, **DEFAULTS | arguments).images[0]


def painted(server, **fields):
    response = server.http.post(PAINT, json={"prompt": "sea", "seed": 7} | fields)
    assert response.status_code == 200, response.text
    return picture(response.json()["data"][0]["b64_json"])


def admin(server, path, verb="POST", /, **body):
    headers = {"authorization": "Bearer root"}
    return server.http.request(verb, f"/admin/stages/{path}", json=body, headers=headers)


def by_every_route(server, size=None):
    """The pictures for the prompt `sea` and the seed 7."""
    client, sized = server.openai, {"size": size} if size else {}
    sides = dict(zip(("width", "height"), map(int, size.split("x")), strict=True)) if size else {}
    asked = {"prompt": "sea", "extra_body": {"seed": 7}, **sized}
    yield [picture(each.b64_json) for each in client.images.generate(**asked).data]
    urls = [each.url for each in client.images.generate(response_format="url", **asked).data]
    yield [Image.open(io.BytesIO(httpx2.get(url).content)) for url in urls]
    yield [picture(each.b64_json) for each in client.images.generate(stream=True, **asked)]
    asked = {"model": "pipeline", "messages": user("sea"), "seed": 7}
    parts = client.chat.completions.create(extra_body=sides, **asked).choices[0].message.content
    yield [picture(part["image_url"]["url"]) for part in parts]
    chunks = client.chat.completions.create(stream=True, extra_body=sized, **asked)
    parts = [part for c in chunks for part in getattr(c.choices[0].delta, "images", ())]
    yield [picture(part["image_url"]["url"]) for part in parts]
    body = {"inputs": "sea", "seed": 7, "params": {"p": sides}}
    images = server.http.post("/v1/generate", json=body).json()["outputs"]["p"]["images"]
    yield [picture(each["$image"]) for each in images]


def test_a_size_gives_the_same_pixels_by_every_route(server, pipe):
    wanted = stock(pipe, width=32, height=48)
    assert [distance(image, wanted) <= 1 for (image,) in by_every_route(server, "32x48")] == [
        True
    ] * 6


@pytest.mark.system
def test_a_size_gives_the_same_pixels_in_python_and_on_the_command_line(server, tmp_path):
    served = painted(server, size="32x48")
    with SyncOrchestrator(CONFIG) as omni:
        result = omni.generate("sea", seed=7, params={"p": {"width": 32, "height": 48}})
    (tmp_path / "c.yaml").write_text(json.dumps(CONFIG))
    sizes = ["--set=p.defaults.width=32", "--set=p.defaults.height=48"]
    command = [sys.executable, "-m", "omnistage", "run", "c.yaml", "sea", "--seed=7", *sizes]
    subprocess.run(command, cwd=tmp_path, check=True)
    (saved,) = tmp_path.glob("out/*/*.png")
    assert distance(served, result["p"].images[0]) == distance(served, Image.open(saved)) == 0


@pytest.mark.system
def test_four_nested_pictures_all_arrive_by_every_route():
    layered = f"{Path(__file__).parents[1] / 'pipelines.py'}:Layered"
    with embedded({"stages": {"p": DIFFUSION | {"pipeline_class": layered}}}) as server:
        for first, *others in by_every_route(server):
            turned = [first.rotate(90 * turn) for turn in (1, 2, 3)]
            assert [distance(*pair) for pair in zip(others, turned, strict=True)] == [0, 0, 0]


def test_each_picture_has_its_seed_and_the_text_that_was_painted(server, pipe):
    answer = server.openai.images.generate(prompt="sea", n=2, extra_body={"seed": 7})
    assert [(each.seed, each.revised_prompt) for each in answer.data] == [
        (7, CAPTION),
        (8, CAPTION),
    ]
    assert distance(picture(answer.data[1].b64_json), stock(pipe, 8)) <= 1
    openai.types.ImagesResponse.model_validate(answer.to_dict())


@pytest.mark.parametrize("envelope", [None, "extra_body", "extra_params"])
def test_vllm_omnis_fields_are_applied_wherever_they_stand(server, pipe, envelope):
    fields = {"seed": 3, "num_inference_steps": 5, "true_cfg_scale": 3.0}
    fields["negative_prompt"] = "noon sky over desert"
    image = painted(server, **({"seed": None, envelope: fields} if envelope else fields))
    assert distance(image, stock(pipe, **fields)) <= 1
    assert distance(image, stock(pipe, **fields | {"true_cfg_scale": 1})) > 10


def test_guidance_that_the_model_ignores_is_refused(server):
    answer = server.http.post(PAINT, json={"prompt": "sea", "guidance_scale": 2})
    assert answer.status_code == 400 and "guidance_scale: has no effect" in answer.text


def test_partial_images_come_first(server, pipe):
    extra = {"seed": 7, "num_inference_steps": 10}
    *partials, last = server.openai.images.generate(
        prompt="sea", stream=True, partial_images=3, output_format="webp", extra_body=extra
    )
    assert [(each.type, each.partial_image_index) for each in partials] == [
        ("image_generation.partial_image", index) for index in range(3)
    ]
    assert len({each.b64_json for each in partials}) == 3
    assert (last.type, last.revised_prompt) == ("image_generation.completed", CAPTION)
    assert {picture(each.b64_json).format for each in (*partials, last)} == {"WEBP"}


def test_a_rounded_size_is_a_warning(server):
    answer = server.http.post(PAINT, json={"prompt": "sea", "size": "33x32"}).json()
    assert answer["size"] == "32x32" and "width 33 became 32" in " ".join(answer["warnings"])


@pytest.mark.parametrize(
    ("fields", "told"),
    [
        ({"output_format": "gif"}, "supported: png, jpeg, webp"),
        ({"response_format": "file"}, "b64_json, url"),
        ({"quality": "hd"}, "supported: auto, standard"),
        ({"style": "vivid"}, "style"),
        ({"num_frames": 9}, "num_frames: stage 'p'"),
        ({"partial_images": 1}, "needs `stream`"),
        ({"output_compression": 50}, "jpeg"),
        ({"output_type": "latent"}, "/v1/generate"),
        ({"size": "big"}, "WIDTHxHEIGHT"),
        ({"size": "32x32", "width": 64}, "twice"),
        ({"size": "8192x8192"}, "max_pixels"),
        ({"n": 17}, "max_n"),
        ({"params": {"p": {"n": 17}}}, "max_n"),
        ({"num_inference_steps": 1001}, "max_steps"),
        ({"ip_adapter_image": "/srv/a.png"}, "ip_adapter_image"),
        ({"ip_adapter_image": {"$image": url_of(png(Image.new("RGB", (4, 4))))}}, "ip_adapter"),
        ({"size": "8x8"}, "at least 16"),
        ({"guidance_scale": 1e300}, "-1000 to 1000"),
        ({"max_sequence_length": 0}, "max_sequence_length"),
        ({"prompt_2": ["a", "b"]}, "expected string"),
        ({"latents": [1]}, "latents"),
        ({"lora": "absent"}, "unknown adapter"),
        ({"lora": {"name": "a", "local_path": "/srv/a"}}, "cannot name a path"),
    ],
)
def test_a_field_that_would_not_be_applied_is_refused(server, fields, told):
    assert told in refusal(server.http.post(PAINT, json={"prompt": "sea"} | fields))


def test_a_painter_refuses_text_and_edits(server):
    with pytest.raises(openai.BadRequestError, match="supported: image"):
        server.openai.chat.completions.create(model="", messages=user("x"), modalities=["text"])
    with pytest.raises(openai.BadRequestError, match="unknown argument 'image'"):
        server.openai.images.edit(prompt="sea", image=png(families.picture(0)))


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_at_step_3_of_500_stops_the_work(server, stream):
    def steps():
        return server.load()["stages"]["p"]["steps"]

    before = steps()
    with unanswered(server, PAINT, {"prompt": "sea", "num_inference_steps": 500, "stream": stream}):
        eventually(lambda: steps() >= before + 3)
    eventually(lambda: server.load()["requests"] == 0)
    admin(server, "p/loras", "GET")  # answered between two steps, after the abort
    left_at = steps()
    assert left_at < before + 400
    assert admin(server, "p/sleep").status_code == 200  # it would drain what was still running
    admin(server, "p/wake")
    assert steps() == left_at


def test_an_adapter_is_registered_by_the_admin_and_chosen_by_name(server, pipe, tmp_path):
    layers = lora_files.own_shapes(pipe, transformer=lora_files.ATTENTION)
    path = lora_files.write(tmp_path / "a.safetensors", lora_files.pairs(layers))
    plain = painted(server)
    assert admin(server, "p/loras", name="team/ink", path=str(path)).status_code == 200
    assert [*admin(server, "p/loras", "GET").json()["replicas"][0]] == ["team/ink"]
    adapted = FluxPipeline.from_pretrained(PAINTER, dtype=torch.float32)
    adapted.load_lora_weights(path, adapter_name="ink")
    assert distance(painted(server, lora="team/ink"), stock(adapted)) <= 1
    adapted.set_adapters("ink", 0.3)
    for lora in ({"name": "team/ink", "scale": 0.3}, {"team/ink": 0.3}):
        assert distance(painted(server, extra_body={"lora": lora}), stock(adapted)) <= 1
    assert distance(stock(adapted), plain) > 5
    assert admin(server, "p/loras/team/ink", "DELETE").status_code == 200
    assert "unknown adapter" in refusal(
        server.http.post(PAINT, json={"prompt": "", "lora": "team/ink"})
    )
    assert distance(painted(server), plain) == 0


def test_a_sleeping_stage_is_not_ready_and_wakes_as_it_was(server):
    before = painted(server)
    assert admin(server, "p/sleep", level=2).json()["replicas"][0]["asleep"] == ["weights"]
    assert server.http.get("/health").status_code == 503
    assert server.http.get("/live").status_code == 200
    assert "asleep" in refusal(server.http.post(PAINT, json={"prompt": "sea"}), 503)
    assert admin(server, "p/wake").status_code == server.http.get("/health").status_code == 200
    assert distance(painted(server), before) == 0


def test_weights_are_updated_from_a_file(server, pipe, tmp_path):
    before, name = painted(server), "proj_out.weight"
    weight = pipe.transformer.state_dict()[name]
    for version, scale in (("half", 0.5), ("back", 1)):
        save_file({name: weight * scale}, path := tmp_path / f"{version}.safetensors")
        told = admin(
            server, "p/weights", weights=str(path), component="transformer", version=version
        )
        assert told.json()["replicas"][0]["version"] == version
        assert (distance(painted(server), before) == 0) == (scale == 1)


def test_a_stage_is_profiled_scaled_and_restarted(server, tmp_path):
    assert admin(server, "p/profile/start", folder=str(tmp_path)).status_code == 200
    painted(server, num_inference_steps=1)
    (trace,) = admin(server, "p/profile/stop").json()["replicas"]
    assert Path(trace).parent == tmp_path and Path(trace).stat().st_size
    assert len(admin(server, "rewrite/scale", replicas=2).json()["replicas"]) == 2
    assert server.http.get("/health").json()["stages"]["rewrite"] == ["ready", "ready"]
    (kept,) = admin(server, "rewrite/scale", replicas=1).json()["replicas"]
    assert admin(server, "rewrite/restart").json()["replicas"][0]["pid"] != kept["pid"]
    assert "replicas" in refusal(admin(server, "rewrite/scale", replicas=0))
    assert "has no sleep" in refusal(admin(server, "rewrite/sleep"))


def test_a_config_maps_a_route_onto_any_stage():
    route = {
        "stage": "s",
        "output": "s.value.picture",
        "revised_prompt": "s.value.said",
        "fields": {"prompt": "request.theme"},
    }
    stages = {"s": step("swatch", inputs={"idea": "request.theme", "width": "request.across"})}
    with embedded(
        {"stages": stages, "serve": {"model": "inks", "routes": {"images": route}}}
    ) as server:
        (made,) = server.openai.images.generate(model="inks", prompt="teal", size="5x3").data
    image = picture(made.b64_json)
    assert (image.size, image.getpixel((0, 0)), made.revised_prompt) == ((5, 3), (4, 0, 0), "TEAL")


@pytest.mark.system
def test_an_edit_equals_stock_inpainting_however_its_mask_is_given(tmp_path):
    family = families.FAMILIES["sd-inpaint"]
    pipe, request = family.build(), family.request(1)
    pipe.save_pretrained(tmp_path)
    wanted = family.stock(pipe, request)
    image, mask = request.inputs["image"], request.inputs["mask_image"]
    clear = Image.new("RGBA", mask.size)
    clear.putalpha(mask.point(lambda level: 255 - level))
    extra = request.params["p"] | {"seed": request.seed}
    extra["negative_prompt"] = request.inputs["negative_prompt"]
    stage = {"type": "diffusion", "model": tmp_path, "device": "cpu", "defaults": family.defaults}
    with embedded({"stages": {"p": stage}}) as server:
        asked = {"prompt": request.inputs["prompt"], "image": png(image)}
        for given, fields in ((clear, extra), (mask, {"extra_params": extra})):
            (made,) = server.openai.images.edit(mask=png(given), extra_body=fields, **asked).data
            assert distance(picture(made.b64_json), wanted) <= 1
        told = list(
            server.openai.images.edit(
                mask=png(clear), stream=True, partial_images=1, extra_body=extra, **asked
            )
        )
        assert [each.type for each in told] == ["image_edit.partial_image", "image_edit.completed"]
        assert distance(picture(told[-1].b64_json), wanted) <= 1
        files = {"image": png(image), "mask_image": png(mask)}
        form = {"prompt": asked["prompt"], "extra_params": json.dumps(extra), "stream": "True"}
        with server.http.stream("POST", "/v1/images/edits", data=form, files=files) as response:
            (last,) = events(response)
        assert distance(picture(last["b64_json"]), wanted) <= 1
        with pytest.raises(openai.BadRequestError, match="supported: PNG"):
            server.openai.images.edit(prompt="x", image=b"not a picture")
        with pytest.raises(openai.BadRequestError):
            server.openai.images.edit(**asked)  # it has no mask


def test_a_painter_answers_a_chats_last_message_and_says_so(server):
    def answer(*messages):
        body = {"messages": messages, "modalities": ["image"], "seed": 7}
        return server.http.post("/v1/chat/completions", json=body).json()

    asked = {"role": "user", "content": CAPTION}
    alone = answer(asked)
    second = answer({"role": "user", "content": "dunes"}, alone["choices"][0]["message"], asked)
    assert second["choices"] == alone["choices"] and "only the last" in second["warnings"][0]
