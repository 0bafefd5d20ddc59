"""`omnistage chat`."""

import io
import json
import os
import pty
import select
import signal
import sys

import pytest

from omnistage import Audio
from tests.support.live import silence
from tests.support.voice_steps import STORY, agent, noted, read_back, said


@pytest.fixture
def chat(cli, tmp_path, monkeypatch):
    def run(text, *flags, status=0, **options):
        (tmp_path / "agent.yaml").write_text(json.dumps(agent(tmp_path / "log", **options)))
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(text.encode())))
        printed = cli("chat", "agent.yaml", *flags, status=status)
        return printed, [said(each["messages"]) for each in noted(tmp_path / "log", "writer")]

    return run


def test_each_line_is_a_turn_and_only_the_answer_is_made(chat, tmp_path):
    printed, asked = chat("\ufeffone\r\n\ntwo\r/new\n/etc/hosts?\n/quit\nlost\n", "--system", "S")
    assert asked == [["S", "one"], ["S", "one", STORY, "two"], ["S", "/etc/hosts?"]]
    assert printed.count(f"{STORY}\n") == 3 and not noted(tmp_path / "log", "voice")


def test_a_file_goes_with_the_next_line_and_out_saves_the_sound(chat, tmp_path):
    (tmp_path / "my question.wav").write_bytes(silence(1).wav())
    edge = {"from": "writer.value", "transform": "tests.support.voice_steps:joined"}
    lines = "/file audio=my question.wav\n\n"
    printed, asked = chat(lines, "--out", "o", voice={"inputs": {"text": edge}})
    (saved,) = (tmp_path / "o").iterdir()
    assert asked == [["short"]] and saved.name in printed and read_back(Audio.read(saved)) == STORY


def test_a_failed_turn_is_reported_and_the_chat_goes_on(chat):
    printed, asked = chat("refuse\n/nwe\n/file audio=missing.wav\nagain\n", status=1)
    assert (
        "not this one" in printed and "did you mean '/new'" in printed and "missing.wav" in printed
    )
    assert asked[-1] == ["again"]


@pytest.mark.real_processes
def test_in_a_terminal_ctrl_c_stops_the_answer_and_ctrl_d_ends_the_chat(tmp_path):
    gate, log = tmp_path / "gate", tmp_path / "log"
    config = agent(log, inline=False, writer={"defaults": {"gate": str(gate)}})
    (tmp_path / "agent.yaml").write_text(json.dumps(config))
    pid, terminal = pty.fork()
    if not pid:
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # A background job inherits it as ignored.
        os.execv(
            sys.executable, [sys.executable, "-m", "omnistage", "chat", tmp_path / "agent.yaml"]
        )

    def type_after(awaited, keys):
        shown = b""
        while awaited not in shown:
            assert select.select([terminal], [], [], 60)[0], shown
            shown += os.read(terminal, 1)
        os.write(terminal, keys)

    try:
        type_after(b"> ", b"one\n")
        type_after(b"The first clause,", b"\x03")
        type_after(b"not in the history", b"")
        gate.touch()
        type_after(b"> ", b"two\n")
        type_after(b"and the end.", b"")
        type_after(b"> ", b"\x04")
        assert os.waitpid(pid, 0)[1] == 0
    finally:
        os.close(terminal)
    assert said(noted(log, "writer")[-1]["messages"]) == ["two"]
