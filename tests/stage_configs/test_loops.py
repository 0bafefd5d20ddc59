"""The shipped configs that are loops, with their real models."""

import base64
import io

import pytest
import torch
from diffusers import DiffusionPipeline
from PIL import Image
from transformers import pipeline

from omnistage import SyncOrchestrator
from omnistage.stage_configs.agent import calculate
from tests.support import PAINTER, distance, together
from tests.support.server import CHAT, serving, user
from training.pixel_check import read

PROMPT = "sunset sky over mountains"


def test_the_agents_calculator_is_exact_and_survives_a_division_by_zero():
    sums = ["123 * 45", "0.1 + 0.2", "-8.5 / 4", "5 / 0"]
    assert [*map(calculate, sums)] == ["5535", "0.3", "-2.125", "undefined"]


@pytest.mark.system
def test_refine_stops_at_the_first_passing_picture_which_stock_paints_and_scores_alike():
    with SyncOrchestrator("refine") as omni:

        def refined(**params):
            return omni.generate(PROMPT, seed=3, params={"refine": params})["refine"].value

        best = refined(threshold=2, tries=4)
        first = refined(threshold=best["score"] - 1e-4)
    assert not best["passed"] and len(best["scores"]) == 4 and best["score"] == max(best["scores"])
    assert first["passed"] and first["seed"] == best["seed"]
    assert len(first["scores"]) == best["scores"].index(best["score"]) + 1

    painter, sizes = DiffusionPipeline.from_pretrained(PAINTER), {"height": 64, "width": 64}
    (stock,) = painter(
        PROMPT,
        **sizes,
        max_sequence_length=8,
        num_inference_steps=best["steps"],
        generator=torch.Generator().manual_seed(best["seed"]),
    ).images
    judge = pipeline("zero-shot-image-classification", "google/siglip-base-patch16-224")
    (verdict,) = judge(best["image"], candidate_labels=[PROMPT])
    assert distance(best["image"], stock) <= 1
    assert best["score"] == pytest.approx(verdict["score"], abs=1e-4)


@pytest.mark.system
def test_refine_answers_the_images_route():
    with serving("refine") as server:
        body = {"prompt": PROMPT, "size": "64x64", "params": {"refine": {"tries": 2}}}
        answer = server.http.post("/v1/images/generations", json=body)
    assert answer.status_code == 200, answer.text
    (picture,) = answer.json()["data"]
    assert Image.open(io.BytesIO(base64.b64decode(picture["b64_json"]))).size == (64, 64)


@pytest.mark.system
def test_the_agent_paints_calculates_and_answers_in_shared_batches():
    asked = ["Paint the mountains at sunset.", "What is 123 times 45?", "Who wrote Hamlet?"]
    with SyncOrchestrator("agent") as omni:
        results = together(omni, asked)
        limited = omni.generate(asked[0], params={"agent": {"max_steps": 0}})["agent"].value
    painted, calculated, known = (result["agent"].value for result in results)
    assert [read(image) for image in painted["images"]] == [("sunset", "mountains")]
    assert calculated["steps"] == [{"tool": "calculate", "argument": "123 * 45", "result": "5535"}]
    assert "5535" in calculated["answer"] and "Shakespeare" in known["answer"]
    assert known["steps"] == limited["steps"] == [] and results[0].stats["writer"].largest_batch > 1


@pytest.mark.system
def test_the_agent_answers_the_chat_route_and_its_calls_count_as_usage():
    earlier = [*user("What is 6 times 7?"), {"role": "assistant", "content": "6 times 7 is 42."}]
    with serving("agent") as server:
        body = {"messages": [*earlier, *user("What is 123 times 45?")]}
        answer = server.http.post(CHAT, json=body).json()
        metrics = server.http.get("/metrics").text
    assert "5535" in answer["choices"][0]["message"]["content"], answer
    tokens = answer["usage"]["completion_tokens"]
    assert tokens and f'tokens_total{{kind="completion",stage="writer"}} {tokens}.0' in metrics
