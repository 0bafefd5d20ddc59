"""`omnistage serve`, with a writer and a painter that share the device from their own processes."""

from concurrent.futures import ThreadPoolExecutor

from tests.gpu.support import COUNTS, PROMPTS, SCENES, SMALL, Writer, mean_gap, painter
from tests.support import PAINTER
from tests.support.server import events, picture, serving


def test_the_server_streams_stocks_text_and_paints_a_lone_stages_picture(device, tmp_path):
    def write(prompt, count):
        body = {"prompt": " ".join(f"w{token}" for token in prompt), "max_tokens": count}
        with server.http.stream("POST", "/v1/completions", json=body | {"stream": True}) as answer:
            *chunks, _ = events(answer)
        text = "".join(chunk["choices"][0]["text"] for chunk in chunks)
        return [int(word[1:]) for word in text.split()]

    writer, common = Writer("Qwen3", tmp_path), {"device": device, "dtype": "float16"}
    stages = {
        "w": {"type": "text", "model": tmp_path, "defaults": {"temperature": 0}, **common},
        "p": {"type": "diffusion", "model": PAINTER, "defaults": SMALL, **common},
    }
    stages["p"]["rows_per_step"] = 8
    with serving({"stages": stages}) as server, ThreadPoolExecutor() as clients:
        answers = clients.map(write, PROMPTS, COUNTS)
        made = server.http.post("/v1/images/generations", json={"prompt": SCENES[0], "seed": 1})
        answers = list(answers)
    writer.check_tokens(answers, device, "float16")
    with painter(device, dtype="float16") as omni:
        same, other = (omni.generate(scene, seed=1)["p"].images[0] for scene in SCENES[:2])
    assert mean_gap(picture(made.json()["data"][0]["b64_json"]), same) < mean_gap(same, other) / 20
