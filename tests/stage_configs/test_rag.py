"""The shipped config `rag`: how it reads a folder, and what it answers."""

from pathlib import Path

import pytest

from omnistage import ConfigError, InvalidRequest, SyncOrchestrator
from omnistage.cli.overrides import overridden
from omnistage.orchestrator.config.loading import read_source
from omnistage.stage_configs.rag import PASSAGE_CHARACTERS, Search, best, passages, read_folder
from tests.support import embedding as models
from tests.support.server import serving, user

NOTE = "The café opens at six.\nIt closes at ten.\n\nDogs are welcome.\n"
PASSAGE = "The café opens at six. It closes at ten. Dogs are welcome."


@pytest.mark.parametrize(
    "data",
    [
        NOTE.encode(),
        NOTE.encode("utf-8-sig"),
        *(NOTE.replace("\n", e).encode() for e in ("\r\n", "\r")),
    ],
)
def test_a_byte_order_mark_and_line_ends_change_nothing(tmp_path, data):
    (tmp_path / "note.txt").write_bytes(data)
    assert read_folder(tmp_path) == (["note.txt"], [PASSAGE])


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (NOTE.encode("utf-16"), "not UTF-8 text; save it as UTF-8"),
        (NOTE.encode("cp1252"), "not UTF-8 text; save it as UTF-8"),
        ("Plain words.".encode("utf-16-le"), "binary or UTF-16"),
        (b" \r\n", "it is empty"),
    ],
)
def test_a_file_that_is_not_text_is_named_with_the_cause(tmp_path, caplog, data, cause):
    (tmp_path / "odd.txt").write_bytes(data)
    with pytest.raises(ConfigError, match=rf"has no text .* odd\.txt is skipped: .*{cause}"):
        read_folder(tmp_path)
    caplog.clear()
    (tmp_path / "note.txt").write_text(NOTE, "utf-8")
    assert read_folder(tmp_path) == (["note.txt"], [PASSAGE])
    assert "odd.txt is skipped" in caplog.text and cause in caplog.text


def test_nested_folders_are_read_but_not_hidden_files_or_other_kinds(tmp_path):
    for name in ("a/b/deep.MD", "top.txt", ".git/x.txt", "._top.txt", "photo.png"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(NOTE, "utf-8")
    assert read_folder(tmp_path)[0] == ["top.txt", str(Path("a/b/deep.MD"))]
    with pytest.raises(ConfigError, match="nowhere is not a folder"):
        read_folder(tmp_path / "nowhere")


def test_passages_are_short_and_lose_no_text():
    text = "One sentence. " * 200 + "\n\n" + "word " * 500 + "\n\n" + "字" * 2000
    found = passages(text)
    assert max(map(len, found)) <= PASSAGE_CHARACTERS and found[0].endswith("sentence.")
    assert "".join("".join(found).split()) == "".join(text.split())


def test_only_passages_near_the_best_score_become_sources():
    found = best(["a", "b", "c"], ["1", "2", "3"], [1.0, -9.0, 4.0], count=3, margin=5)
    assert [source["file"] for source in found] == ["3", "1"]


def test_search_finds_the_nearest_passage_and_refuses_another_models_question(tmp_path):
    model, other = (models.embedder(tmp_path / str(seed), seed=seed) for seed in (0, 1))
    question, *notes = models.texts(3, 5, 6, 7)
    (folder := tmp_path / "notes").mkdir()
    for number, note in enumerate(notes):
        (folder / f"{number}.txt").write_text(note)
    search = Search(str(folder), {"model": model})
    with pytest.raises(InvalidRequest, match="give both the same model"):
        search(question, models.encode(other, question, prompt_name="query"), 2)
    asked = models.encode(model, question, prompt_name="query")
    nearest = (-models.encode(model, notes, prompt_name="document") @ asked).argsort()[:2]
    assert search(question, asked, 2)["files"] == [f"{number}.txt" for number in nearest]


@pytest.mark.system
def test_it_answers_from_a_folder_that_the_command_line_names(tmp_path):
    (tmp_path / "cat.txt").write_text("The office cat is called Biscuit.")
    (tmp_path / "wifi.md").write_text("The network's password changes every March.")
    config = overridden(read_source("rag"), [f"search.init_kwargs.folder={tmp_path}"])
    with SyncOrchestrator(config) as omni:
        answer = omni.generate("What is the office cat called?")["answer"].value
    assert "Biscuit" in answer and answer.endswith("\n\nSources: cat.txt")


@pytest.mark.system
def test_it_chats_about_its_sample_and_the_writer_reads_the_history():
    question = "Who built the lighthouse?"
    earlier = [{"role": "system", "content": "Be brief. " * 50}, *user("Hello.")]
    earlier.append({"role": "assistant", "content": "Hello. Ask me about the island."})
    with serving("rag") as server:
        create = server.openai.chat.completions.create
        alone = create(model="rag", messages=user(question))
        later = create(model="rag", messages=earlier + user(question))
        chunks = create(model="rag", messages=user(question), stream=True)
        streamed = [chunk.choices[0].delta.content or "" for chunk in chunks]
        assert len(server.openai.embeddings.create(model="rag", input="a").data[0].embedding) == 384
    for answer in (alone, later):
        text = answer.choices[0].message.content
        assert "Lindqvist" in text and text.endswith("Sources: lighthouse.txt")
    assert later.usage.prompt_tokens > alone.usage.prompt_tokens + 100
    assert len(streamed) > 2 and "".join(streamed) == alone.choices[0].message.content
