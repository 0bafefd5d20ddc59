"""What `omnistage run` shows while it works."""

import json
import os
import pty

from tests.support import function


def test_users_text_stays_text_in_paths_and_on_the_terminal(folder):
    rows = [{"id": "../../up", "prompt": "[bold]x\x1b[2J"}, {"id": "../../UP", "prompt": "é" * 500}]
    output = folder.run(*folder.prompts("\n".join(map(json.dumps, rows)), "rows.jsonl"))
    assert "[bold]x" in output and "\x1b" not in output
    assert len(list((folder.path / "out").glob("up-*.png"))) == 2


def test_a_terminal_shows_text_while_it_streams(folder):
    folder.configure({"teller": function("die_once")})
    rows = folder.prompts(json.dumps({"inputs": {"marker": str(folder.path / "go")}}))
    screen, terminal = pty.openpty()
    with folder.start(*rows, stdout=terminal, env={**os.environ, "TERM": "xterm"}) as process:
        os.close(terminal)
        shown = b""
        while b" ab" not in shown:  # the stage waits after these two letters
            shown += os.read(screen, 4096)
        assert b"teller" in shown and b"0 of 1 finished" in shown
        process.kill()
    os.close(screen)
