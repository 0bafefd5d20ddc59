"""Every turn of a conversation with voice_chat reaches its writer as text."""

import pytest

from omnistage import Audio, InvalidRequest, SyncOrchestrator
from tests.support.audio import SENTENCES, spoken_sentences

pytestmark = pytest.mark.system
NOTED = {"role": "assistant", "content": "Noted."}


@pytest.fixture(scope="module")
def omni():
    with SyncOrchestrator("voice_chat") as omni:
        yield omni


def user(content):
    is_sound = isinstance(content, Audio)
    return {
        "role": "user",
        "content": [{"type": "audio", "audio": content}] if is_sound else content,
    }


def answer(omni, inputs, **params):
    params = {"writer": {"max_tokens": 6} | params}
    written = omni.generate(inputs, params=params, outputs=["writer"])["writer"]
    return written.text, written.usage.prompt_tokens


def test_a_spoken_conversation_is_answered_as_the_typed_one_however_it_is_given(omni):
    first, second = spoken_sentences()
    typed = [user(SENTENCES[0]), NOTED, user(SENTENCES[1])]
    wanted = answer(omni, {}, messages=typed)
    assert wanted[1] > answer(omni, SENTENCES[1])[1]
    assert answer(omni, {"messages": [user(first), NOTED, user(second)]}) == wanted
    assert answer(omni, {"history": [user(first), NOTED], "audio": second}) == wanted
    assert answer(omni, {"history": [user(first), NOTED], "prompt": SENTENCES[1]}) == wanted
    assert answer(omni, {"audio": second}, history=typed[:2]) == wanted


def test_calls_of_tools_and_their_results_pass_untouched(omni):
    call = {"id": "a", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    rest = [{"role": "assistant", "content": None, "tool_calls": [call]}]
    rest += [{"role": "tool", "tool_call_id": "a", "content": "7"}]
    inputs = {"messages": [user(spoken_sentences()[0]), *rest]}
    result = omni.generate(inputs, outputs=["question"])
    assert result["question"].value == {"messages": [user(SENTENCES[0]), *rest]}


def test_a_turn_that_would_be_lost_is_refused(omni):
    with pytest.raises(InvalidRequest, match="no speech was heard"):
        answer(omni, {"messages": [user(Audio([0.0] * 16_000, 16_000))]})
    with pytest.raises(InvalidRequest, match="cannot go with `prompt`"):
        answer(omni, {"messages": [user("Hi.")], "prompt": "Bye."})
    with pytest.raises(InvalidRequest, match="'history' is given as a parameter and as an input"):
        answer(omni, {"history": [user("Hi."), NOTED], "prompt": "Bye."}, history=[NOTED])
    with pytest.raises(InvalidRequest, match="a mapping with a `type`"):
        answer(omni, {"messages": [user([{"type": None}])]})
