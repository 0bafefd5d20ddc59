"""CSV and TSV files, as spreadsheets, data frames and people write them."""

import io

import pandas as pd
import pytest

from omnistage import InvalidRequest
from omnistage.cli.run.rows import read_rows

EXPECTED = [("a harbour, at dawn", 7, "007"), ('a 5" café; "open"', None, "")]
CLEAN = 'prompt,seed,sku\n"a harbour, at dawn",7,007\n"a 5"" café; ""open""",,\n'
SEMICOLONS = 'prompt;seed;sku\na harbour, at dawn;7;007\n"a 5"" café; ""open""";;\n'
TABS = 'prompt\tseed\tsku\na harbour, at dawn\t7\t007\na 5" café; "open"\t\t\n'
FRAME = pd.read_csv(io.StringIO(CLEAN), dtype={"sku": str})  # its seeds are floats
SAVED = {
    "clean.csv": CLEAN,
    "excel.CSV": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "mac.csv": CLEAN.replace("\n", "\r"),
    "semicolons.csv": SEMICOLONS,
    "stated.csv": f"\ufeffsep=;\r\n{SEMICOLONS}",
    "tabs.tsv": TABS,
    "tabs.csv": TABS,
    "blank_rows.csv": "\n,,\n" + CLEAN.replace("\n", "\n\n , ,\n"),
    "empty_columns.csv": CLEAN.replace("\n", ",,\n"),
    "short_row.csv": CLEAN.removesuffix(",,\n"),
    "headers.csv": CLEAN.replace("prompt,seed,sku", " Prompt ,SEED,sku "),
    "typed.csv": 'seed, prompt, sku\n7, "a harbour, at dawn", 007\n, a 5" café; "open",\n',
    "joined.csv": CLEAN.replace("007\n", "007\n\ufeffprompt,seed,sku\n"),
    "pandas.csv": FRAME.to_csv(),
}


def read(folder, name, text):
    (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return list(read_rows([], folder / name, []))


@pytest.mark.parametrize("name", SAVED)
def test_a_table_gives_the_same_rows_however_it_was_saved(tmp_path, name):
    rows = read(tmp_path, name, SAVED[name])
    assert [(row.inputs["prompt"], row.seed, row.carried["sku"]) for row in rows] == EXPECTED
    assert [*rows[0].carried] == ["Unnamed: 0"] * (name == "pandas.csv") + ["sku"]
    (same,) = read(tmp_path, "p.jsonl", '{"prompt": "a harbour, at dawn", "seed": 7}')
    assert rows[0].id == same.id


def test_a_cell_may_be_large_and_keeps_its_line_breaks_and_spaces(tmp_path):
    prompt = " one\r\ntwo\n\n" + "x" * 200_000
    (row,) = read(tmp_path, "p.csv", f'"my\nnote";prompt\r\n a ;"{prompt}"\r\n')
    assert (row.inputs, row.carried) == ({"prompt": prompt}, {"my\nnote": " a "})


def test_a_table_of_one_column_has_no_separator(tmp_path):
    rows = read(tmp_path, "p.csv", 'prompt\na, b; c\n"d, ""e"""\nprompt\n')
    assert [row.inputs["prompt"] for row in rows] == ["a, b; c", 'd, "e"', "prompt"]


@pytest.mark.parametrize(
    ("text", "told"),
    [
        ("prompt,seed\n", "p.csv: the file has no prompts"),
        ("prompt\na\ncafé".encode("cp1252"), "p.csv, line 3: not UTF-8 text"),
        ("prompt\na".encode("utf-16"), "p.csv, line 1: not UTF-8 text"),
        ("prompt,a,a\nx,1,2", "line 1: two columns are named 'a'"),
        ("prompt,Prompt\nx,y", "line 1: 'prompt' and 'Prompt' both mean `prompt`"),
        ("\nprompt,a;b\nx,y", "line 2: the separator could be ',' or ';'; add .* sep=,"),
        ('sep=,\nprompt,seed\n"a\nb",1\nc, d,2', "line 5: 3 cells, but the header has 2"),
        ('prompt,seed\na,1\n"b,2\nc,3', "line 3: a quote is not closed"),
        (
            'Report\nprompt,seed\n"a",1',
            "line 3: .* line 1, which has one column, is not the header",
        ),
        (
            "a harbour,1\ndunes,2",
            "line 1: no row has the input 'prompt', .* reads 'a harbour', '1'",
        ),
        ("prompt,sead\na,1", "line 1: no stage reads 'sead'; did you mean 'seed'"),
        ("prompt,seed\na,1\nb,1.5", "line 3: seed: expected integer, got '1.5'"),
        ("prompt,seed\na,2.19697E+14", "line 2: seed: expected integer"),  # it has lost digits
        ("prompt,seed\na,-1", "line 2: seed: .* from 0 to"),
        ('prompt,seed\na,"1,000"', "line 2: seed: '1,000' could be 1000 or 1.000"),
        ("id,prompt\n1,a\n1,b", "line 3: an earlier row has the id '1'"),
    ],
)
def test_a_bad_or_ambiguous_table_is_refused_with_its_line(tmp_path, text, told):
    with pytest.raises(InvalidRequest, match=told):
        read(tmp_path, "p.csv", text)


def test_a_similar_name_is_carried_if_it_is_a_word_or_the_real_one_is_there(tmp_path):
    (row,) = read(tmp_path, "p.csv", "prompt,prompts,speed,file,input\na,b,c,d,e")
    assert [*row.carried] == ["prompts", "speed", "file", "input"]
