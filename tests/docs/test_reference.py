"""The reference's generated tables, and the names of ours in the page for vLLM-Omni's users."""

import inspect
import re
from typing import Annotated, Literal

import pytest
from msgspec import Meta, Struct, field
from msgspec import inspect as types

import omnistage
from docs import generate
from docs.generate import commands, config, python_api, server
from omnistage.cli.arguments import parsers
from omnistage.orchestrator.config.document import PipelineConfig
from omnistage.orchestrator.config.schema import load_config
from omnistage.server.routes import ENDPOINTS
from omnistage.stages.options.common import Size
from omnistage.stages.types import STAGE_TYPES
from omnistage.stages.types.diffusion import OwnParams
from omnistage.stages.types.text import TextRequest
from tests.support import ROOT

COMING = (ROOT / "docs/guides/from-vllm-omni.md").read_text("utf-8")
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


@pytest.mark.parametrize("page", generate.PAGES, ids=lambda page: page.name)
def test_the_reference_is_up_to_date(page):
    text = page.read_text("utf-8")
    assert text == generate.filled(text), "run `make docs`"


def test_the_reference_has_every_table_and_every_commands_flags():
    text = "".join(page.read_text("utf-8") for page in generate.PAGES)
    regions = {found[1] for found in generate.REGION.finditer(text)}
    assert {region.split()[0] for region in regions} == set(generate.TABLES)
    assert {f"flags {command}" for command in parsers()[1]} <= regions


def test_only_a_marked_region_is_replaced():
    page = "Before.\n<!-- make docs: flags download -->\n{}<!-- end -->\nAfter.\n"
    table = "| Argument | Meaning |\n|---|---|\n| `CONFIG …` | More pipelines |"
    assert generate.filled(page.format("stale\n") * 2) == page.format(f"\n{table}\n\n") * 2


@pytest.mark.parametrize("rest", ["", "<!-- make docs: flags -->\n<!-- end -->\n"])
def test_a_region_without_an_end_is_refused(rest):
    with pytest.raises(ValueError, match="the region 'routes' has no"):
        generate.filled(f"<!-- make docs: routes -->\nProse.\n{rest}")


@pytest.mark.parametrize(
    ("table", "start"),
    [
        (lambda: commands.flags("serve"), "| `--port N` | 8000 | The port to listen on;"),
        (commands.flags, "| `-v, --verbose` | Also show"),
        (server.routes, "| `POST /v1/audio/speech` | Speak a text | A form or JSON |  |"),
        (server.routes, "| `GET /live` | Say whether the server is alive |  | No key |"),
        (server.admin_routes, "| `DELETE /admin/stages/{stage}/loras/{name}` | Remove an"),
        (server.metrics, "| `omnistage_stage_tokens_total` | counter | `stage`, `kind` |"),
        (server.metrics, "| `omnistage_request_seconds` | histogram | `route` |"),
        (python_api.public_names, "| `Orchestrator(config, *, handle_signals=False)` | Runs"),
        (python_api.public_names, "| `Rank(pid, weight_bytes)` | One process of a replica |"),
        (lambda: python_api.methods("Orchestrator", "o"), "| `await o.abort(request_id) -> bool`"),
        (lambda: python_api.methods("Session", "s"), "| `async with s.listen(*, turn_detection="),
    ],
)
def test_a_table_has_the_row_that_the_code_declares(table, start):
    assert any(row.startswith(start) for row in table().splitlines())


def test_a_row_comes_from_its_fields_declaration():
    assert config.table(Example).splitlines()[2:] == [
        r"| `from` | text | required | Either a \| or none |",
        "| `share` | number > 0, ≤ 1 | `0.5` | A share |",
        "| `room` | size | a quarter | Memory |",
        "| `modes` | list of (`a` or `b`) |  | Modes |",
    ]


def test_a_field_without_a_description_stops_the_page():
    with pytest.raises(LookupError, match=r"Undescribed\.first has no description"):
        config.table(Undescribed)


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
    assert set(OPTIONS) <= set(config.SECTION_OF)
    rows = set(re.findall(r"^\| `(\w+)` \|", config.sections(), re.MULTILINE))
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
