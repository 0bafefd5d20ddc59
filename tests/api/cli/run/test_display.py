"""What `omnistage run` shows while it works."""

import json
import os
import pty

from omnistage import TextDelta
from omnistage.cli.run.display import Display
from tests.support import embedding, function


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


def test_plain_output_does_not_alternate_between_two_texts(capsys):
    display = Display(["writer", "answer"], total=1, verbose=False)
    for word in ("Tea ", "is ", "ready."):
        for stage in ("writer", "answer"):
            display.event("row", TextDelta(word, stage))
    assert capsys.readouterr().out == "writer: Tea is ready."


def test_a_run_shows_an_embeddings_file_and_a_rerankers_scores(cli, tmp_path):
    inline = ("--set", "model.inline=true")
    shown = cli("run", embedding.embedder(tmp_path), "a cat", "--out", "vectors", *inline)
    (file,) = (tmp_path / "vectors").glob("*.npy")
    assert f"model: {file.name}" in shown
    model = embedding.cross_encoder(tmp_path / "reranker")
    row = {"inputs": {"query": "a cat", "documents": ["the sea"]}}
    (tmp_path / "rows.jsonl").write_text(json.dumps(row))
    shown = cli("run", model, "--prompts", "rows.jsonl", "--out", "scores", *inline)
    scores = json.loads(shown.partition("model: ")[2].splitlines()[0])
    embedding.assert_close(scores, embedding.predict(model, "a cat", ["the sea"]))
