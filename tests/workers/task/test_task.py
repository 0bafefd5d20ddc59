"""A task stage gives each request what the stock pipeline gives it alone, however they batch."""

import functools
import inspect
from contextlib import ExitStack

import numpy as np
import pytest
import torch
from PIL import Image
from transformers import pipeline
from transformers.pipelines import SUPPORTED_TASKS, _resolve_impl

from omnistage import Audio, ConfigError, InvalidRequest, Orchestrator, Request, SyncOrchestrator
from omnistage.orchestrator.config.loading import read_source
from omnistage.stages.types.task import TASKS
from tests.support import eventually, function, together
from tests.support.task import (
    SPEECH,
    TEXTS,
    asking,
    assert_same,
    assert_stock,
    batches,
    inline,
    rows_through,
)

RANDOM = np.random.default_rng(0)
IMAGES = [Image.fromarray(RANDOM.integers(0, 256, (n, 40, 3), np.uint8)) for n in (33, 40, 56)]
CLIPS = [Audio(RANDOM.uniform(-1, 1, 4000), 16_000) for _ in range(3)]
WINDOWS = {"stride": 8, "aggregation_strategy": "simple", "ignore_labels": []}
LABELS = {"candidate_labels": ["cat", "red dog", "sea"]}


@pytest.fixture(scope="module")
def served(model):
    """Return a function that starts a model's stage once, for tests that need no fresh one."""
    with ExitStack() as stages:
        yield functools.cache(lambda name: stages.enter_context(inline(model(name))))


@pytest.fixture(scope="module")
def classifier(served):
    return served("classifier")


@pytest.mark.parametrize(
    ("name", "task", "input", "values", "params"),
    [
        ("classifier", "text-classification", "prompt", TEXTS, {"top_k": None}),
        ("entailer", "zero-shot-classification", "text", TEXTS, LABELS),
        ("tagger", "token-classification", "text", TEXTS, {"ignore_labels": []}),
        ("tagger", "token-classification", "text", [t * 70 for t in TEXTS], WINDOWS),
        ("filler", "fill-mask", "text", [f"{text} [MASK]" for text in TEXTS], {"top_k": 2}),
        ("embedder", "feature-extraction", "text", TEXTS, {"return_tensors": True}),
        ("viewer", "image-classification", "image", IMAGES, {}),
        ("gauge", "depth-estimation", "image", IMAGES, {}),
        ("owl", "zero-shot-object-detection", "image", IMAGES, LABELS | {"threshold": 0.0}),
        ("clip", "zero-shot-image-classification", "image", IMAGES, LABELS),
        ("detector", "object-detection", "image", IMAGES, {"threshold": 0.0}),
        ("segmenter", "image-segmentation", "image", IMAGES, {}),
        ("hearer", "audio-classification", "audio", CLIPS, {}),
        ("transcriber", SPEECH, "audio", CLIPS, {"return_timestamps": "word"}),
        ("transcriber", SPEECH, "audio", CLIPS, {"chunk_length_s": 0.12}),
    ],
)
def test_a_task_is_told_from_its_model_and_a_batch_changes_no_result(
    model, served, name, task, input, values, params
):
    assert served(name).health()["t"][0].reason.startswith(task)
    results = together(served(name), asking(input, values, **params))
    assert batches(results) == [3, 3, 3]
    assert_stock(results, task, model(name), values, **params)


def test_after_its_trial_a_batch_is_one_forward_whatever_is_done_with_the_logits(classifier):
    together(classifier, TEXTS)
    with rows_through("BertEmbeddings") as rows:
        results = together(classifier, [*TEXTS, *asking("text", TEXTS, top_k=2)])
    assert rows == [6]
    assert [len(result["t"].value) for result in results] == [1, 1, 1, 2, 2, 2]


def test_a_long_text_does_not_make_short_ones_pay_for_its_length(classifier):
    assert batches(together(classifier, ["cat " * 100, *TEXTS])) == [1, 3, 3, 3]


def test_where_padding_changes_a_result_only_equal_lengths_merge(model):
    texts = [*TEXTS, "a dog"]
    with inline(model("leaky")) as omni:
        rounds = [together(omni, texts) for _ in range(2)]
    assert [batches(results) for results in rounds] == [[1, 1, 1, 1], [2, 1, 1, 2]]
    assert_stock(rounds[0] + rounds[1], "feature-extraction", model("leaky"), texts * 2)


def test_a_model_that_refuses_batches_is_asked_only_once(model):
    with inline(model("unbatchable")) as omni:
        results = together(omni, ["a cat", "the dog"])
        with rows_through("GPT2Block") as rows:
            results += together(omni, ["a cat", "the dog"])
    assert rows == [1, 1] and batches(results) == [1] * 4
    assert_stock(results, "text-classification", model("unbatchable"), ["a cat", "the dog"] * 2)


def test_pictures_with_other_labels_or_clips_of_other_lengths_do_not_merge(model, served):
    others = asking("image", IMAGES[:1], candidate_labels="sea, mat, dog")
    results = together(served("clip"), asking("image", IMAGES[:2], **LABELS) + others)
    assert batches(results) == [2, 2, 1]
    task, labels = "zero-shot-image-classification", ["sea", "mat", "dog"]
    assert_stock(results[2:], task, model("clip"), IMAGES[:1], candidate_labels=labels)
    clips = [*CLIPS[:2], Audio(RANDOM.uniform(-1, 1, (2, 9000)), 44_100)]
    results = together(served("transcriber"), asking("audio", clips))
    assert batches(results) == [2, 2, 1]
    assert_stock(results, SPEECH, model("transcriber"), clips)


def test_a_long_clip_reaches_a_ctc_model_in_chunks(model, served):
    clip = Audio(RANDOM.uniform(-1, 1, 16_000 * 31), 16_000)
    omni = served("transcriber")
    with rows_through("Wav2Vec2Encoder") as rows:
        result = omni.generate({"audio": clip.wav()})
    assert rows == [1, 1]
    assert_stock(
        [result], SPEECH, model("transcriber"), [Audio.read(clip.wav())], chunk_length_s=30
    )


def test_the_best_label_and_its_score_feed_the_next_stage(model):
    stages = {
        "t": {"type": "task", "model": model("entailer"), "defaults": LABELS, "inline": True},
        "echo": function("echo", inputs={"prompt": "t.label"}, inline=True),
    }
    with SyncOrchestrator({"stages": stages}) as omni:
        result = omni.generate(TEXTS[1])
    wanted = pipeline("zero-shot-classification", model("entailer"))(TEXTS[1], **LABELS)
    assert result["echo"].value == wanted["labels"][0]
    assert result["t"].score == pytest.approx(wanted["scores"][0], abs=1e-5)


def test_segments_without_scores_have_no_best_label(served):
    output = served("segmenter").generate({"image": IMAGES[0]})["t"]
    assert output.value[0]["label"] and (output.label, output.score) == (None, None)


def test_a_pair_of_texts_is_scored_together(classifier, model):
    output = classifier.generate({"text": TEXTS[0], "text_pair": TEXTS[1]})["t"]
    stock = pipeline("text-classification", model("classifier"))
    wanted = stock({"text": TEXTS[0], "text_pair": TEXTS[1]})
    assert_same({"label": output.label, "score": output.score}, wanted)
    assert output.score != pytest.approx(stock(TEXTS[0])[0]["score"])


@pytest.mark.parametrize(
    ("name", "task", "params"),
    [("speaker", "text-to-audio", {}), ("writer", "text-generation", {"max_new_tokens": 8})],
)
def test_a_seed_gives_a_sampling_task_what_it_gives_the_stock_pipeline(model, name, task, params):
    seeds = [1, 2, 1]
    with inline(model(name), task=task, defaults=params) as omni:
        outputs = [r["t"] for r in together(omni, [Request("a cat", seed=n) for n in seeds])]
    stock = pipeline(task, model(name))
    for output, seed in zip(outputs, seeds, strict=True):
        torch.manual_seed(seed)
        assert_same(output.value, stock("a cat", **params))
    first, second, third = [output.text or output.audio for output in outputs]
    assert first == third != second


def test_a_bad_request_fails_alone(classifier, model):
    bad = [{"text": "cat " * 200}, {"text": 5}, {"text": ["a"]}]
    bad += asking("text", ["a"], function_to_apply=3)  # which is found out after the forward
    outcomes = together(classifier, [*bad, *TEXTS])
    told = ["202 tokens, and the model reads 128", "a string, got int", "`each`", "function_to_app"]
    for outcome, words in zip(outcomes, told, strict=False):
        assert isinstance(outcome, InvalidRequest) and words in str(outcome)
    assert batches(outcomes[4:]) == [4, 4, 4]
    assert_stock(outcomes[4:], "text-classification", model("classifier"), TEXTS)


def test_a_request_that_breaks_the_forward_fails_alone_and_spoils_no_trial(model):
    def refuse_blue(module, args):
        if isinstance(module, torch.nn.Embedding) and module.num_embeddings < 30:
            assert not (args[0] == blue).any()

    blue = pipeline("feature-extraction", model("embedder")).tokenizer.vocab["blue"]
    hook = torch.nn.modules.module.register_module_forward_pre_hook(refuse_blue)
    with hook, inline(model("embedder")) as omni:
        for _ in range(2):
            kinds = [type(outcome).__name__ for outcome in together(omni, TEXTS)]
            assert kinds == ["Result", "StageError", "Result"]
            assert batches(together(omni, TEXTS[::2])) == [2, 2]


def test_a_request_of_many_steps_stops_when_it_is_aborted(model):
    many = {"candidate_labels": ["cat"] * 50_000}
    with inline(model("entailer")) as omni, rows_through("BertEmbeddings") as rows:
        with omni.stream({"text": "a dog", **many}):
            eventually(lambda: rows)
        eventually(lambda: omni.rpc("t", "jobs") == [0])
        result = omni.generate({"text": "a dog", **LABELS})
    assert len(rows) < 50_000 and batches([result]) == [1]
    assert_stock([result], "zero-shot-classification", model("entailer"), ["a dog"], **LABELS)


@pytest.mark.parametrize(
    ("name", "task", "params"),
    [("tagger", "token-classification", {}), ("entailer", "zero-shot-classification", LABELS)],
)
def test_a_pipeline_cuts_a_text_only_if_it_may(model, name, task, params):
    long = ["cat " * 200]
    with inline(model(name), defaults=params) as omni:
        refusal, cut = together(omni, [*long, *asking("text", long, truncation=True)])
    assert isinstance(refusal, InvalidRequest) and "128 tokens" in str(refusal)
    assert_stock([cut], task, model(name), long, **params)


@pytest.mark.parametrize(
    ("name", "inputs", "told"),
    [
        ("entailer", {"text": "a", **LABELS, "multi_lable": True}, "did you mean 'multi_label'"),
        ("entailer", {"text": "a"}, "missing 'candidate_labels'"),
        ("entailer", {"text": "a", "candidate_labels": []}, "a list of strings"),
        ("embedder", {"text": "a", "tokenize_kwargs": {"max_lenght": 4}}, "mean 'max_length'"),
        ("embedder", {"text": "a", "prompt": "a"}, "give one of them"),
        ("embedder", {"text": "a", "seed": -1}, "seed"),
        ("transcriber", {"audio": CLIPS[0], "max_new_tokens": 4}, "unknown argument"),
        ("transcriber", {"audio": np.zeros(4000, np.float32)}, "omnistage.Audio"),
        ("transcriber", {"audio": b"words"}, "cannot be read as audio"),
        ("transcriber", {"audio": Audio([], 8000)}, "no samples"),
        ("speaker", {"text": "a", "forward_params": {"custom_generate": "./a"}}, "unknown key"),
    ],
)
def test_what_a_pipeline_would_ignore_or_misread_is_refused(served, name, inputs, told):
    with pytest.raises(InvalidRequest, match=told):
        served(name).generate(inputs)


def test_a_string_is_never_opened_as_a_path(served, tmp_path):
    IMAGES[0].save(tmp_path / "image", "png")
    (tmp_path / "audio").write_bytes(CLIPS[0].wav())
    for name, input in (("viewer", "image"), ("transcriber", "audio")):
        with pytest.raises(InvalidRequest, match="got str"):
            served(name).generate({input: str(tmp_path / input)})


@pytest.mark.parametrize(
    ("options", "told"),
    [
        ({"task": "text-clasification"}, "did you mean 'text-classification'"),
        ({"lora_path": "some/adapter"}, "lora_path: a task stage takes no adapters"),
        ({"partial_loras": True}, "partial_loras: a task stage takes no adapters"),
        ({"max_cpu_loras": 2}, "max_cpu_loras"),
        ({"load_kwargs": {"local_files_only": True}}, "HF_HUB_OFFLINE"),
    ],
)
def test_an_option_that_would_not_work_is_refused_before_loading(options, told):
    with pytest.raises(ConfigError, match=told):
        Orchestrator({"stages": {"t": {"type": "task", "model": "some/model", **options}}})


def test_a_task_that_the_model_was_not_trained_for_or_that_cannot_be_told_is_refused(model):
    with pytest.raises(ConfigError, match="BertModel, which was not trained for text-class"):
        inline(model("embedder"), task="sentiment-analysis").start()
    with pytest.raises(ConfigError, match="cannot be inferred for ViTModel"):
        inline(model("image-embedder")).start()


def test_dtype_and_load_kwargs_reach_the_model(model):
    options = {"dtype": "bfloat16", "load_kwargs": {"hidden_act": "relu"}}
    with inline(model("embedder"), defaults={"return_tensors": True}, **options) as omni:
        got = omni.generate("a cat")["t"].value
    stock = pipeline(
        "feature-extraction",
        model("embedder"),
        dtype="bfloat16",
        model_kwargs={"hidden_act": "relu"},
    )
    assert got.dtype == torch.bfloat16 and torch.equal(got, stock("a cat", return_tensors=True))


def test_every_pipeline_is_listed_with_names_that_its_code_reads():
    assert TASKS.keys() == SUPPORTED_TASKS.keys()
    for task, listed in TASKS.items():
        source = inspect.getsource(_resolve_impl(SUPPORTED_TASKS[task]["impl"]))
        passed_to_the_tokenizer = {"truncation", "max_length", "padding", "add_special_tokens"}
        unread = {name for name in listed.takes.split() if name not in source}
        assert unread <= (passed_to_the_tokenizer if task == "text-classification" else set())


def test_a_model_in_place_of_a_config_is_a_task_stage_unless_it_writes_text(model):
    kinds = {"classifier": "task", "transcriber": "task", "viewer": "task", "writer": "text"}
    assert {k: read_source(model(k)).data["stages"]["model"]["type"] for k in kinds} == kinds
