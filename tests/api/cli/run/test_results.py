"""results.csv, as a spreadsheet and pandas read it."""

import csv
import json

import pandas as pd

from tests.support import function

HARD = ["007", "é, 猫; 🙂", 'say "hi"\r\nagain', " padded ", "-5", "-1e-3", "NA", "it's", "1/2"]
FORMULAS = ["=1+1", "+49 30 1234", "-2+3", "@SUM(A1)", "\t=1", " =1"]


def test_text_comes_through_unchanged_except_that_formulas_are_escaped(folder):
    folder.configure({"f": function("echo", inline=True)})
    with (folder.path / "rows.csv").open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([["=note", "prompt"], *([t, t] for t in HARD + FORMULAS)])
    folder.run("--prompts=rows.csv")
    path = folder.path / "out/results.csv"
    frame = pd.read_csv(path, dtype=str, keep_default_na=False)
    added = ["id", "seed", "status", "f.value", "error", "warnings", "seconds"]
    assert list(frame) == ["'=note", "prompt", *added]
    for column in ("'=note", "prompt", "f.value"):
        assert list(frame[column]) == HARD + [f"'{text}" for text in FORMULAS]
    assert path.read_bytes().startswith(b"\xef\xbb\xbf") and b'\r\n"007",' in path.read_bytes()
    records = folder.records()
    assert all(records[text]["carried"] == {"=note": text} for text in HARD + FORMULAS)
    assert list(pd.read_csv(path)["seed"]) == [records[text]["seed"] for text in HARD + FORMULAS]


def test_rows_keep_the_order_of_the_input_and_not_that_in_which_they_end(folder):
    folder.use_function(
        "import asyncio\nlast = asyncio.Event()\n"
        "async def f(prompt):\n"
        "    last.set() if prompt == 'c' else await last.wait()\n"
        "    return prompt * 2"
    )
    folder.run("b", "a", "b", "c")
    assert json.loads(folder.lines("out/manifest.jsonl")[0])["inputs"] == {"prompt": "c"}
    assert folder.results("f.value") == [["bb"], ["aa"], ["bb"], ["cc"]]


def test_resume_replaces_a_failure_and_runs_nothing_for_an_edit_of_a_carried_column(folder):
    table = "ID,Seed,prompt,status\nx,7.0,a,old\n,,flaky,old\n"
    folder.run(*folder.prompts(table, "rows.csv"), status=1)
    a, flaky = folder.results()
    assert list(a)[:6] == ["ID", "Seed", "prompt", "status", "result.status", "f.value"]
    assert (a["ID"], a["Seed"], a["result.status"]) == ("x", "7", "finished")
    assert (folder.path / "out" / a["f.value"]).exists()
    assert flaky["result.status"] == "failed" and "not yet" in flaky["error"]
    assert int(flaky["Seed"]) == folder.records()["flaky"]["seed"]

    (folder.path / "gate").touch()
    folder.run(*folder.prompts(table.replace("old", "new"), "rows.csv"), "--resume")
    assert folder.results("status", "result.status", "error") == [["new", "finished", ""]] * 2
    assert sorted(folder.lines("log")) == ["a", "flaky", "flaky"]
    edited = folder.prompts(table.replace(",a,", ",b,"), "rows.csv")
    assert "row 'x' has changed" in folder.run(*edited, "--resume", status=2)


def test_a_jsonl_row_is_spread_over_columns_and_a_mapped_stage_gives_a_list(folder):
    each = {"prompt": {"from": "request.words", "each": True}}
    folder.configure({"f": function("keywords", inline=True, inputs=each)})
    rows = [{"inputs": {"words": ["a"]}, "params": {"f": {"n": 1}}}, {"words": [], "tags": [1]}]
    folder.run(*folder.prompts("\n".join(map(json.dumps, rows)), "rows.jsonl"))
    first, second = folder.results()
    assert [*first.items()][:3] == [("words", '["a"]'), ("f.n", "1"), ("tags", "")]
    assert json.loads(first["f.value"]) == [{"prompt": "a", "n": 1}] and second["tags"] == "[1]"


def test_results_can_be_the_next_jobs_input_but_are_never_overwritten_by_it(folder):
    folder.configure({"f": function("echo", inline=True)})
    folder.run("a", "b")
    again = ["--prompts=out/results.csv", "--resume"]
    assert "results.csv would be overwritten" in folder.run(*again, status=2)
    folder.run(*again, "--out=next")
    assert folder.results("id", "seed", "result.f.value", out="next") == folder.results(
        "id", "seed", "f.value"
    )
    (folder.path / "results.csv").write_text("mine")
    assert "results.csv would be overwritten" in folder.run("a", "--out=.", status=2)


def test_a_failure_while_writing_leaves_the_earlier_results_whole(folder, monkeypatch):
    def full_disk(value):
        raise OSError("No space left on device")

    folder.run("a")
    before = folder.results()
    monkeypatch.setattr("omnistage.cli.run.results._cell", full_disk)
    assert "No space left" in folder.run("a", "b", "--resume", status=1)
    assert folder.results() == before and len(folder.records()) == 2
