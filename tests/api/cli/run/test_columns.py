"""Where a column goes, and which type its cells get, in a real run."""

import json

import pytest
from PIL import Image

from tests.support import PAINTER, function

TYPED = """
from typing import Literal

def f(prompt, code: str = "", steps: int = 1, scale: float = 1, hd: bool = False, times=2,
      size: Literal[256, 512] = 256, tags: list[str] | None = None, loose=None):
    return [prompt, code, steps, scale, hd, times, size, tags, loose]
"""


def values(folder, column="f.value"):
    return [json.loads(cell) for (cell,) in folder.results(column)]


def test_cells_get_the_types_that_the_function_declares(folder):
    folder.use_function(TYPED)
    table = (
        "prompt;Code;steps;scale;hd;times;size;tags;loose\n"
        "123;007;4.0;7,5;TRUE;3;512;['a', 'b'];12\n"
        "true;;;; no ;;;;\n"
    )
    folder.run(*folder.prompts(table, "rows.csv"))
    assert folder.results("f.value") == [
        ['["123","007",4,7.5,true,3,512,["a","b"],"12"]'],
        ['["true","",1,1,false,2,256,null,null]'],
    ]


def test_a_dotted_column_is_a_parameter_and_an_edge_gives_its_type_to_an_input(folder):
    inputs = {"prompt": "request.text", "steps": "request.count"}
    folder.use_function(TYPED, inputs=inputs)
    folder.run(*folder.prompts("text,count,f.scale,f.code,steps\na,3,0.5,12,x", "rows.csv"))
    (record,) = folder.records().values()
    assert record["inputs"] == {"text": "a", "count": 3} and record["carried"] == {"steps": "x"}
    assert record["params"] == {"f": {"scale": 0.5, "code": "12"}}


def test_jsonl_keys_are_read_or_carried_as_columns_are(folder):
    folder.use_function(TYPED)
    row = {"prompt": "a", "steps": 3, "f.hd": True, "code": None, "meta": {"k": [1]}, "rank": 2}
    assert "unread: meta, rank" in folder.run(*folder.prompts(json.dumps(row), "rows.jsonl"))
    assert values(folder)[0][:5] == ["a", "", 3, 1, True]
    assert folder.records()["a"]["carried"] == {"meta": {"k": [1]}, "rank": 2}


@pytest.mark.parametrize(
    ("table", "told"),
    [
        ("prompt,steps\na,1\nb,many", "rows.csv, line 3: steps: expected integer, got 'many'"),
        ("prompt,size\na,300", "line 2: size: expected 256 or 512"),
        ("prompt,sead\na,1", "line 1: no stage reads 'sead'; did you mean 'seed'?"),
        ("prompt,stpes\na,1", "line 1: no stage reads 'stpes'; did you mean 'steps'?"),
        ("prompt,f.step\na,1", "line 1: unknown parameter 'f.step'; did you mean 'f.steps'?"),
        ("steps,caption\n1,a", "line 1: no row has the input 'prompt'"),
    ],
)
def test_a_bad_column_is_refused_before_any_row_runs(folder, table, told):
    folder.use_function(TYPED)
    assert told in folder.run(*folder.prompts(table, "rows.csv"), status=2)
    assert list((folder.path / "out").iterdir()) == []


def test_where_the_config_names_the_inputs_a_near_miss_is_refused_before_loading(folder):
    folder.use_function(TYPED, inputs={"prompt": "request.prompt"})
    refused = folder.run(*folder.prompts("prompt,sead\na,1", "rows.csv"), status=2)
    assert "did you mean 'seed'" in refused and "loading" not in refused


def test_an_empty_cell_is_empty_text_only_where_there_is_no_default_and_no_prompt(folder):
    folder.use_function("def f(prompt, context, id, seed: int): return [prompt, context, id, seed]")
    folder.run(*folder.prompts("id,seed,prompt,context\n01,5,a,\n02,6,,b", "rows.csv"), status=1)
    assert folder.results("f.value", "error") == [
        ['["a","","01",5]', ""],
        ["", "stage 'f': missing 'prompt'"],
    ]


def test_a_function_of_any_keywords_gets_every_named_column_as_text(folder):
    folder.configure({"f": function("keywords", inline=True)})
    folder.run(*folder.prompts(",Prompt,n,seed\n0,a,007,1", "rows.csv"))
    assert values(folder) == [{"prompt": "a", "n": "007"}]


def test_a_condition_reads_false_as_false(folder):
    folder.use_function(TYPED, inputs={"prompt": "request.prompt"}, when="request.wanted")
    folder.run(*folder.prompts("prompt,wanted\na,TRUE\nb,FALSE\nc,0\nd,", "rows.csv"))
    assert [prompt for prompt, record in folder.records().items() if record["stages"]] == ["a"]


def test_a_cell_is_a_path_from_the_table_only_where_a_stage_takes_a_picture(folder):
    folder.use_function(
        "from PIL.Image import Image\n"
        "def f(image, refs: list[Image], audio: str):\n"
        "    return [image.width, [each.width for each in refs], audio]"
    )
    (folder.path / "data").mkdir()
    for width in (2, 3):
        Image.new("RGB", (width, 1)).save(folder.path / f"data/{width}.png")
    table = 'image,refs,audio\n2.png,"[""3.png"", ""2.png""]",3.png\n'
    folder.run(*folder.prompts(table, "data/rows.csv"))
    assert values(folder) == [[2, [3, 2], "3.png"]]
    refused = folder.run(*folder.prompts(f"{table}4.png,,x", "data/rows.csv"), "--resume", status=2)
    assert "line 3: image: " in refused and "4.png: no such file" in refused


def test_a_diffusion_stage_declares_its_columns_once_it_has_loaded(folder):
    defaults = {"height": 64, "width": 64, "max_sequence_length": 8, "num_inference_steps": 1}
    painter = {"type": "diffusion", "model": str(PAINTER), "inline": True, "max_batch_size": 1}
    folder.configure({"painter": painter | {"defaults": defaults}})
    table = "Prompt,Width,painter.num_inference_steps,place\ndawn sky over sea,32,2,007\n"
    folder.run(*folder.prompts(table, "rows.csv"))
    (row,), (record,) = folder.results(), folder.records().values()
    assert Image.open(folder.path / "out" / row["painter.images"]).size == (32, 64)
    assert record["stages"]["painter"]["params"]["num_inference_steps"] == 2
    assert [name for name in row if "." in name] == [
        "painter.num_inference_steps",
        "painter.images",
    ]
    assert row["place"] == "007"
