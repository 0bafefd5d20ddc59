"""A language model's answer loses its markup on the way to a voice, and on no other way."""

import pytest

from omnistage import ConfigError, SyncOrchestrator
from omnistage.orchestrator.config.schema import load_config
from tests.support.server import step
from tests.support.server_steps import tone
from tests.support.text import SMALL_VOCAB, save_tiny

ANSWER = "# Tea\n---\nRead **this**."
SENTENCES = {"from": "writer.text", "stream": "sentence", "each": True}
VOICES = {
    "streamed": (SENTENCES, ["Tea", "Read this."]),
    "whole": ("writer.text", ["Tea\nRead this."]),
    "relayed": ("relay.value", ["night sky over # Tea\nRead this."]),
    "declined": (SENTENCES | {"strip_markup": False}, ANSWER.splitlines()),
    "typed": ("request.prompt", ["*Hi*"]),
    "asked": ({"from": "request.prompt", "strip_markup": True}, ["Hi"]),
}


@pytest.fixture(scope="module")
def result(tmp_path_factory):
    model = save_tiny("Qwen3", tmp_path_factory.mktemp("writer"), vocab_size=SMALL_VOCAB)
    stages = {name: step("tone", inputs={"text": edge}) for name, (edge, _) in VOICES.items()}
    stages["writer"] = {"type": "text", "model": model, "defaults": {"choices": [ANSWER]}}
    stages["relay"] = step("rewrite", inputs={"idea": "writer.text"})
    stages = {name: stage | {"inline": True} for name, stage in stages.items()}
    with SyncOrchestrator({"stages": stages, "outputs": [*stages]}) as omni:
        return omni.generate("*Hi*")


@pytest.mark.parametrize("voice", VOICES)
def test_a_voice_gets_the_words_of_an_answer(result, voice):
    outputs = result[voice] if isinstance(result[voice], list) else [result[voice]]
    assert [each.value for each in outputs] == [tone(text) for text in VOICES[voice][1]]


def test_other_stages_and_the_caller_get_the_markup(result):
    assert result["writer"].text == ANSWER and result["relay"].value.endswith(ANSWER)


def test_markup_cannot_be_removed_from_single_tokens():
    edge = {"from": "writer.value", "stream": "token", "strip_markup": True}
    with pytest.raises(ConfigError, match="use `stream: sentence`"):
        load_config({"stages": {"writer": step("talk"), "b": step("tone", inputs={"text": edge})}})
