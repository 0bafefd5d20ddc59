"""Chat and completions through the openai package, against stock `generate`."""

import json

import openai
import pydantic
import pytest
import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor
from transformers.utils import cached_file

from omnistage import SyncOrchestrator, create_app
from tests.support import SMOL
from tests.support.server import embedded, png, url_of, user
from tests.support.text import SMALL_VOCAB, Stock, save_tiny
from tests.support.voice_steps import STORY, agent, noted

TURNS = [
    {"role": "system", "content": "Answer in one word."},
    {"role": "user", "content": "My name is Ada."},
    {"role": "assistant", "content": "Hello."},
    {"role": "user", "content": "What is my name?"},
]
pytestmark = pytest.mark.filterwarnings("ignore:deprecated")
GREEDY = {"model": "tiny", "max_tokens": 6, "temperature": 0}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tiny("Qwen3", tmp_path_factory.mktemp("chat") / "tiny", vocab_size=SMALL_VOCAB)


@pytest.fixture(scope="module")
def server(model):
    with embedded(model) as running:
        yield running


@pytest.fixture(scope="module")
def stock(model):
    return Stock(model)


def expected(stock, text):
    tokens = stock.greedy(text, 6)
    return stock.tokenizer.decode(tokens, skip_special_tokens=True), len(tokens)


@pytest.mark.parametrize("messages", [user("Name a colour."), TURNS, TURNS[:3]])
def test_a_chat_equals_generate_whole_or_streamed(server, stock, messages):
    text, count = expected(stock, prompt := stock.chat(messages))
    whole = server.openai.chat.completions.create(messages=messages, **GREEDY)
    assert whole.choices[0].message.content == text and whole.model == "tiny"
    read = len(stock.tokenizer(prompt).input_ids)
    assert (whole.usage.prompt_tokens, whole.usage.total_tokens) == (read, read + count)
    with server.openai.chat.completions.stream(
        messages=messages, stream_options={"include_usage": True}, **GREEDY
    ) as stream:
        joined = (
            stream.get_final_completion()
            if count < 6
            else stream.until_done().current_completion_snapshot
        )
    assert joined.choices[0].message.content == text
    assert joined.choices[0].message.role == "assistant"
    assert joined.choices[0].finish_reason == whole.choices[0].finish_reason
    assert joined.usage.completion_tokens == count
    openai.types.chat.ChatCompletion.model_validate(whole.to_dict())


def test_a_hub_model_is_served_under_its_id():
    assert [*create_app(SMOL).orchestrators] == [SMOL]


def test_an_answer_can_be_sent_back_as_it_came(server, stock):
    first = server.openai.chat.completions.create(messages=TURNS[:2], **GREEDY).choices[0].message
    parts = [{"type": "text", "text": TURNS[3]["content"]}]
    sent = [{**TURNS[0], "role": "developer"}, TURNS[1], first, *user(parts)]
    plain = [*TURNS[:2], {"role": "assistant", "content": first.content}, TURNS[3]]
    second = server.openai.chat.completions.create(messages=sent, **GREEDY)
    assert second.choices[0].message.content == expected(stock, stock.chat(plain))[0]


def test_completions_take_text_tokens_and_lists_without_the_template(server, stock):
    prompts = ["The capital of France is", "One, two, three,"]
    texts = [expected(stock, prompt)[0] for prompt in prompts]
    create = server.openai.completions.create
    both = create(prompt=prompts, **GREEDY)
    assert [(c.index, c.text) for c in both.choices] == list(enumerate(texts))
    assert both.usage.completion_tokens == 12 and both.choices[0].finish_reason == "length"
    tokens = stock.tokenizer(prompts[0]).input_ids
    assert create(prompt=tokens, **GREEDY).choices[0].text == texts[0]
    stop = texts[1][-5:]
    chunks = list(create(prompt=prompts[1], stream=True, stop=[stop], **GREEDY))
    assert "".join(c.choices[0].text for c in chunks) == texts[1].partition(stop)[0] != ""
    assert chunks[-1].choices[0].finish_reason == "stop"


def test_each_choice_has_the_seed_that_recreates_it(server):
    def sampled(**fields):
        answer = server.openai.chat.completions.create(
            model="tiny",
            messages=user("Say something."),
            temperature=2,
            max_completion_tokens=5,
            **fields,
        )
        return [choice.message.content for choice in answer.choices]

    first, second = sampled(seed=1, n=2)
    assert first != second
    assert sampled(extra_body={"extra_params": {"seed": 2}}) == [second]
    assert sampled(seed=1, extra_body={"top_k": 1}) == sampled(seed=2, extra_body={"top_k": 1})


def test_structured_output_parses(server):
    class Verdict(pydantic.BaseModel):
        warm: bool

    asked = {"model": "tiny", "messages": user("Is the sun warm?"), "temperature": 0}
    parsed = server.openai.chat.completions.parse(response_format=Verdict, **asked)
    message = parsed.choices[0].message
    assert message.parsed == Verdict(**json.loads(message.content))


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("content", "told"),
    [
        ("word " * 40_000, "max_model_len"),
        ([{"type": "image_url", "image_url": {"url": "http://127.0.0.1:1/a"}}], "allow_media_from"),
        (
            [{"type": "image_url", "image_url": {"url": url_of(png(Image.new("RGB", (4, 4))))}}],
            "reads only text",
        ),
    ],
    ids=["long", "url", "image"],
)
def test_what_the_model_cannot_read_is_a_400(server, content, told, stream):
    with pytest.raises(openai.BadRequestError, match=told):
        server.openai.chat.completions.create(model="tiny", messages=user(content), stream=stream)


def test_what_the_chat_template_refuses_is_a_400(tmp_path):
    save_tiny("Qwen3", tmp_path, vocab_size=SMALL_VOCAB)
    (tmp_path / "chat_template.jinja").write_text(
        "{{ raise_exception('no system role') if messages[0].role == 'system' else 'Hello' }}"
    )
    with (
        embedded(tmp_path) as server,
        pytest.raises(openai.BadRequestError, match="no system role"),
    ):
        server.openai.chat.completions.create(model=tmp_path.name, messages=TURNS)


def test_an_openai_stage_can_call_it_with_a_history(server, stock):
    stage = {"type": "openai", "base_url": f"{server.url}/v1", "inline": True}
    params = {"w": {"history": TURNS[:3], "max_tokens": 6, "temperature": 0}}
    with SyncOrchestrator({"stages": {"w": stage}}) as omni:
        result = omni.generate(TURNS[3]["content"], params=params)
    assert result["w"].text == expected(stock, stock.chat(TURNS))[0]


@pytest.mark.system
def test_a_picture_in_a_chat_equals_generate(tmp_path):
    name = "HuggingFaceTB/SmolVLM-256M-Instruct"
    processor = AutoProcessor.from_pretrained(name)
    processor.image_processor.do_image_splitting = False  # Each tile takes seconds to encode.
    processor.save_pretrained(tmp_path)
    for file in ("config.json", "generation_config.json", "model.safetensors"):
        (tmp_path / file).symlink_to(cached_file(name, file))
    image = Image.new("RGB", (512, 32), "red")
    question = {"type": "text", "text": "What colour is this?"}
    with embedded(tmp_path) as server:
        part = {"type": "image_url", "image_url": {"url": url_of(png(image)), "detail": "auto"}}
        asked = GREEDY | {"model": tmp_path.name, "messages": user([part, question])}
        answer = server.openai.chat.completions.create(**asked)
        assert "image" in server.http.get("/v1/pipeline").json()["inputs"]
    text = processor.apply_chat_template(
        user([{"type": "image"}, question]), add_generation_prompt=True
    )
    given = processor(text=[text], images=[[image]], return_tensors="pt")
    model = AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32)
    made = model.generate(**given, max_new_tokens=6, do_sample=False)[0, given.input_ids.shape[1] :]
    assert answer.choices[0].message.content == processor.decode(made, skip_special_tokens=True)
    assert "red" in answer.choices[0].message.content.lower()


def test_typed_text_takes_the_place_of_the_transcript_that_the_writer_reads(tmp_path):
    earlier = [*user("one"), {"role": "assistant", "content": "two"}]
    with embedded(agent(log := tmp_path / "log", shout={})) as server:
        reply = server.openai.chat.completions.create(
            model="pipeline", messages=[*earlier, *user("three")]
        )
        assert reply.choices[0].message.content == STORY
        assert server.openai.completions.create(model="pipeline", prompt="four").choices[0].text
    assert [each["messages"] for each in noted(log, "writer")] == [
        [*earlier, *user("THREE")],
        user("FOUR"),
    ]
    assert noted(log, "listener") == []
