"""The generated config reference, and the names of ours in the page for vLLM-Omni's users."""

import inspect
import re
from pathlib import Path
from typing import Annotated, Literal

import pytest
from msgspec import Meta, Struct, field
from msgspec import inspect as types

import omnistage
from docs import generate
from omnistage.cli.arguments import parsers
from omnistage.orchestrator.config.document import PipelineConfig
from omnistage.orchestrator.config.schema import load_config
from omnistage.server.routes import ENDPOINTS
from omnistage.stages.options.common import Size
from omnistage.stages.types import STAGE_TYPES
from omnistage.stages.types.diffusion import OwnParams
from omnistage.stages.types.text import TextRequest

COMING = (Path(generate.__file__).parent / "guides/from-vllm-omni.md").read_text("utf-8")
OPTIONS = (PipelineConfig, *STAGE_TYPES.values())


class Example(Struct):
    source: str = field(name="from")
    """Either a | or
    none."""
    share: Annotated[float, Meta(gt=0, le=1)] = 0.5
    """A share."""
    room: Size | None = None
    """Memory. Default: a quarter."""
    modes: list[Literal["a", "b"]] = []
    """Modes."""


class Undescribed(Struct):
    """A class's docstring describes no field."""

    first: int = 0
    second: int = 0
    """Nor does the next field's."""


def test_the_reference_is_up_to_date():
    assert generate.PAGE.read_text("utf-8") == generate.page(), "run `make docs`"


def test_a_row_comes_from_its_fields_declaration():
    assert generate.table(Example).splitlines()[2:] == [
        r"| `from` | text | required | Either a \| or none |",
        "| `share` | number > 0, ≤ 1 | `0.5` | A share |",
        "| `room` | size | a quarter | Memory |",
        "| `modes` | list of (`a` or `b`) |  | Modes |",
    ]


def test_a_field_without_a_description_stops_the_page():
    with pytest.raises(LookupError, match=r"Undescribed\.first has no description"):
        generate.table(Undescribed)


def keys(kind, prefix=""):
    """Every dotted path of keys in a type, passing over the names that a user chooses."""
    match kind:
        case types.StructType():
            if kind.tag_field:
                yield prefix + kind.tag_field
            for each in kind.fields:
                yield prefix + each.encode_name
                yield from keys(each.type, f"{prefix}{each.encode_name}.")
        case types.UnionType():
            for each in kind.types:
                yield from keys(each, prefix)
        case types.DictType(value_type=item) | types.ListType(item_type=item):
            yield from keys(item, prefix)


def keys_of(*structs):
    return {key for struct in structs for key in keys(types.type_info(struct))}


def test_every_key_of_a_config_has_a_row():
    assert set(OPTIONS) <= set(generate.SECTION_OF)
    rows = set(re.findall(r"^\| `(\w+)` \|", generate.page(), re.MULTILINE))
    assert {key.split(".")[-1] for key in keys_of(*OPTIONS)} - rows == {"type"}


def ours(heading):
    """The names in the column "Here" under a heading."""
    section = COMING.split(f"\n## {heading}\n")[1].split("\n## ")[0]
    cells = [line.split("|")[2] for line in section.splitlines() if line.startswith("|")]
    names = set(re.findall("`(.+?)`", " ".join(cells)))
    assert names
    return names


def test_the_options_and_parameters_that_it_maps_to_exist():
    assert ours("Options") <= keys_of(*OPTIONS)
    assert ours("Parameters") <= keys_of(TextRequest, OwnParams)


def test_the_methods_that_it_maps_to_exist():
    methods = dict(inspect.getmembers(omnistage.Orchestrator, inspect.isfunction))
    keywords = {f"generate({name})" for name in inspect.signature(methods["generate"]).parameters}
    assert ours("Python") <= {*omnistage.__all__, *methods, *keywords}


def test_the_commands_that_it_maps_to_parse():
    parser, _ = parsers()
    for command in ours("Command line"):
        assert parser.parse_args(command.split()[1:]).config == "CONFIG"


def test_the_routes_that_it_maps_to_exist():
    assert ours("Routes") <= {endpoint.path for endpoint in ENDPOINTS}


def test_its_example_is_a_whole_config(tmp_path):
    (example,) = re.findall(r"```yaml\n(.*?)```", COMING, re.DOTALL)
    (tmp_path / "pipeline.yaml").write_text(example)
    assert load_config(tmp_path / "pipeline.yaml").outputs == ["painter"]
