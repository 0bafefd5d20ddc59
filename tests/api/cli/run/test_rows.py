"""Prompt files, as `--prompts` reads them."""

import pytest

from omnistage import InvalidRequest
from omnistage.cli.run.rows import read_rows


def read(tmp_path, data, name="p.txt"):
    (tmp_path / name).write_bytes(data)
    return [(row.inputs, row.params, row.seed) for row in read_rows([], tmp_path / name, [])]


def test_prompt_files_as_people_save_them(tmp_path):
    clean = read(tmp_path, "a, b\n# é\n".encode())
    assert [inputs["prompt"] for inputs, _, _ in clean] == ["a, b", "# é"]
    for messy in ("\ufeffa, b\r\n\r\n  # é \t", "a, b\r# é\r"):
        assert read(tmp_path, messy.encode()) == clean
    row = '{"inputs": {"k": 1}, "params": {"f": {"n": 2}}, "seed": 7.0, "id": null}\r\n\n'
    assert read(tmp_path, row.encode("utf-8-sig")) == [({"k": 1}, {"f": {"n": 2}}, 7)]


@pytest.mark.parametrize(
    ("name", "data", "told"),
    [
        ("p.txt", "é".encode("utf-16"), "save the file as UTF-8"),
        ("p.txt", "a".encode("utf-16-le"), "save the file as UTF-8"),
        ("p.txt", b"\n\n", "no prompts"),
        ("p.txt", "a\né".encode("cp1252"), "line 2: not UTF-8 text"),
        ("p.xlsx", b"PK", "expected CSV, TSV, JSONL, or text"),
        ("p.jsonl", b'{"prompt": "a"}\n{"prompt": ', "line 2: expected one JSON object"),
        ("p.jsonl", b'{"promt": "a"}', "line 1: no stage reads 'promt'; did you mean 'prompt'"),
        ("p.jsonl", b'{"prompt": "a", "param": {"f": {}}}', "line 1: .* did you mean 'params'"),
        ("p.jsonl", b'{"prompt": "a", "Prompt": "b"}', "line 1: Prompt: `prompt` is given twice"),
        ("p.jsonl", b'{"text": "a"}', "line 1: no row has the input 'prompt', .* reads 'text'"),
        ("p.jsonl", b'{"inputs": {"a": 1, "a": 2}}', "line 1: .* the key 'a' is given twice"),
        ("p.jsonl", b'{"seed": 1.5}', "line 1: seed"),
        ("p.jsonl", b'{"id": 1}\n{"id": "1"}', "line 2: an earlier row has the id '1'"),
    ],
)
def test_a_bad_prompt_file_is_refused_with_its_line(tmp_path, name, data, told):
    with pytest.raises(InvalidRequest, match=told):
        read(tmp_path, data, name)
