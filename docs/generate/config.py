"""The sections of config.md, from the option structs.

A field's description is the string under it. A last sentence that starts with "Default:" goes to
that column, for a default that is worked out later. Links start from docs/reference.
"""

import ast
import inspect
import json
import re
from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple, get_args

import msgspec
from msgspec import Struct
from msgspec import inspect as types

from omnistage.orchestrator.config.document import PipelineConfig
from omnistage.stages.options.common import ModelOptions, Placement, Size, StageOptions
from omnistage.stages.options.edges import Condition, Edge
from omnistage.stages.options.launch import Resources
from omnistage.stages.options.parallel import DiffusionParallel, Hsdp, TextParallel
from omnistage.stages.options.serving import Route, Routes, ServeOptions
from omnistage.stages.options.sessions import SessionOptions
from omnistage.stages.types import STAGE_TYPES
from omnistage.stages.types.diffusion import DiffusionOptions, OwnParams
from omnistage.stages.types.diffusion_acceleration import AttentionOptions, Cache, Selector
from omnistage.stages.types.diffusion_loading import Component
from omnistage.stages.types.embedding import (
    EmbeddingOptions,
    EmbeddingRequest,
    RerankOptions,
    RerankRequest,
)
from omnistage.stages.types.function import FunctionOptions
from omnistage.stages.types.openai import OpenAIOptions, OpenAIRequest
from omnistage.stages.types.task import TaskOptions
from omnistage.stages.types.text import TextOptions, TextRequest

from . import markdown

NAMED_TYPES = {"size": Size, "selector": Selector}
PLAIN_TYPES: dict[type[types.Type], str] = {
    types.AnyType: "any",
    types.BoolType: "bool",
    types.StrType: "text",
    types.IntType: "integer",
    types.FloatType: "number",
}
NO_LIMIT = 10**6  # a bound from here on only keeps arithmetic from overflowing


class Section(NamedTuple):
    heading: str
    struct: type[Struct] | None
    lead: str = ""

    @property
    def link(self) -> str:
        title = self.heading.lstrip("# ")
        anchor = re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-")
        return f"[{title}](#{anchor})"


def _cache_section(cache: type[Struct]) -> Section:
    summary = " ".join(str(cache.__doc__).split())
    return Section(f"#### `{cache.__struct_config__.tag}`", cache, summary)


SECTIONS = (
    Section("## The pipeline", PipelineConfig),
    Section(
        "## Every stage",
        StageOptions,
        f"Each stage has a `type`: {', '.join(f'`{name}`' for name in STAGE_TYPES)}, or "
        "[your own](stages.md#a-new-stage-type).\n[Failures](failures.md) explains the timeouts, "
        "retries and restarts.",
    ),
    Section("### Placement", Placement, "An entry of `per_replica`."),
    Section("### Resources", Resources, "Under `resources`, with `launcher: ray`."),
    Section(
        "## Model stages",
        ModelOptions,
        "Text, diffusion, task, embedding and rerank stages take these, besides "
        "[those of every stage](#every-stage).",
    ),
    Section(
        "## Text stages",
        TextOptions,
        "[`type: text`](text.md) also takes the options of a [model stage](#model-stages).",
    ),
    Section(
        "### Text ranks",
        TextParallel,
        "Under [`parallel`](parallel.md#text). Both use the same ranks, so they must be equal if "
        "both are given.",
    ),
    Section(
        "## Text parameters",
        TextRequest,
        "Give these in `defaults`, in `inputs`, or in a request's `params`. \"The model's\" means "
        "its generation config,\nand then the default of transformers' `generate`. A field of the "
        "`template` that has one of the names from\n`lora` on is only that field.",
    ),
    Section(
        "## Diffusion stages",
        DiffusionOptions,
        "[`type: diffusion`](diffusion.md) also takes the options of a "
        "[model stage](#model-stages). One that would do nothing\non the model, or needs absent "
        "hardware, is refused at the start.",
    ),
    Section(
        "### Diffusion parameters",
        OwnParams,
        "A request takes the named arguments of the pipeline's `__call__`, such as "
        "`num_inference_steps`, and these.\nWhere the pipeline has an argument of one of the names "
        "from `fps` on, it gets that value instead.",
    ),
    Section("### Components", Component, "An entry of `components`."),
    Section(
        "### Step caches",
        None,
        "Under [`cache`](acceleration.md#step-caches), with one of these as its `type`. A higher "
        "threshold skips more, and changes\nthe picture more.",
    ),
    *map(_cache_section, get_args(Cache)),
    Section("### Attention", AttentionOptions, "Under [`attention`](acceleration.md#attention)."),
    Section(
        "### Diffusion ranks",
        DiffusionParallel,
        "Under [`parallel`](parallel.md#diffusion). The first six multiply to the number of ranks. "
        "`hsdp` and `vae` use\nthose ranks, or make their own if no other mode does.",
    ),
    Section("### HSDP", Hsdp, "The long form of `parallel.hsdp`."),
    Section(
        "## Function stages",
        FunctionOptions,
        "[`type: function`](stages.md#function-stages) also takes the options of "
        "[every stage](#every-stage).",
    ),
    Section(
        "## Task stages",
        TaskOptions,
        "[`type: task`](tasks.md) also takes the options of a [model stage](#model-stages), except "
        "those for adapters.",
    ),
    Section(
        "## Embedding stages",
        EmbeddingOptions,
        "[`type: embedding`](embeddings.md) also takes the options of a "
        "[model stage](#model-stages), except\nthose for adapters.",
    ),
    Section(
        "### Embedding parameters",
        EmbeddingRequest,
        "Give these in `defaults`, in `inputs`, or in a request's `params`.",
    ),
    Section(
        "## Rerank stages",
        RerankOptions,
        "[`type: rerank`](embeddings.md#reranking) also takes the options of a "
        "[model stage](#model-stages), except\nthose for adapters.",
    ),
    Section(
        "### Rerank parameters",
        RerankRequest,
        "Give these in `defaults`, in `inputs`, or in a request's `params`.",
    ),
    Section(
        "## OpenAI stages",
        OpenAIOptions,
        "[`type: openai`](remote.md) also takes the options of [every stage](#every-stage). "
        "`max_batch_size` is the number\nof calls that a replica has open at once.",
    ),
    Section(
        "### OpenAI parameters",
        OpenAIRequest,
        "Give these in `defaults`, in `inputs`, or in a request's `params`.",
    ),
    Section(
        "## Edges",
        Edge,
        "The long form of an entry of `inputs`. A function is named as `./file.py:name` or "
        "`package.module:name`, and\ntakes one value.",
    ),
    Section(
        "### Conditions",
        Condition,
        "The long form of [`when` and `unless`](pipelines.md#conditions).",
    ),
    Section("## Sessions", SessionOptions, "Under `sessions`, for [conversations](sessions.md)."),
    Section(
        "## Serving",
        ServeOptions,
        "Under `serve`, for [the HTTP server](serving.md). The limits hold for what a request "
        "sets, by any route; a stage's\n`defaults` may be higher.",
    ),
    Section(
        "### Routes",
        Routes,
        "Under `serve.routes`. True lets a route "
        "[find its stage](serving.md#from-routes-to-stages), and false turns it off.",
    ),
    Section("### Route", Route, "Where a route differs from what the graph suggests."),
)
SECTION_OF = {section.struct: section for section in SECTIONS if section.struct}


def sections() -> str:
    parts = []
    for heading, struct, lead in SECTIONS:
        parts += [heading, lead, table(struct) if struct else ""]
    return "\n\n".join(filter(None, parts))


def table(struct: type[Struct]) -> str:
    """The struct's fields, less those that it inherits from one with a table of its own."""
    rows = []
    for field in msgspec.structs.fields(struct):
        owner = next(c for c in struct.__mro__ if field.name in inspect.get_annotations(c))
        if owner is not struct and owner in SECTION_OF:
            continue
        meaning, _, default = description(owner, field.name).partition(" Default: ")
        cells = (
            f"`{field.encode_name}`",
            type_text(types.type_info(field.type)),
            default.removesuffix(".") or _default_text(field),
            meaning.removesuffix("."),
        )
        rows.append(cells)
    return markdown.table(("Name", "Type", "Default", "Meaning"), rows)


def description(owner: type, name: str) -> str:
    (definition,) = ast.parse(inspect.getsource(owner)).body
    for pair in pairwise(ast.iter_child_nodes(definition)):
        match pair:
            case ast.AnnAssign(ast.Name(field)), ast.Expr(ast.Constant(str(text))) if field == name:
                return " ".join(text.split())
    raise LookupError(f"{owner.__name__}.{name} has no description: put a string under it")


def type_text(kind: types.Type) -> str:
    match kind:
        case types.UnionType():
            return " or ".join(dict.fromkeys(_alternatives(kind)))
        case types.LiteralType(values=values):
            return " or ".join(f"`{value}`" for value in values)
        case types.StructType(cls=struct):
            return SECTION_OF[struct].link
        case types.DictType(value_type=types.AnyType()):
            return "map"
        case types.DictType(value_type=item) | types.ListType(item_type=item):
            holder = "map" if isinstance(kind, types.DictType) else "list"
            text = type_text(item)
            return f"{holder} of ({text})" if " or " in text else f"{holder} of {text}"
        case types.IntType() | types.FloatType():
            return f"{PLAIN_TYPES[type(kind)]} {_bounds(kind)}".strip()
    return PLAIN_TYPES[type(kind)]


def _alternatives(union: types.UnionType) -> Iterator[str]:
    kinds = [kind for kind in union.types if not isinstance(kind, types.NoneType)]
    for name, alias in NAMED_TYPES.items():
        if kinds == [types.type_info(each) for each in get_args(alias)]:
            yield name
            return
    tags = {kind.tag for kind in kinds if isinstance(kind, types.StructType)}
    for kind in kinds:
        if not (isinstance(kind, types.LiteralType) and tags.issuperset(kind.values)):
            yield type_text(kind)


def _bounds(kind: types.IntType | types.FloatType) -> str:
    if kind.ge is not None and kind.le is not None and kind.le < NO_LIMIT:
        return f"{kind.ge:g} to {kind.le:g}"
    bounds = {">": kind.gt, "≥": kind.ge, "<": kind.lt, "≤": kind.le}.items()
    return ", ".join(f"{sign} {n:g}" for sign, n in bounds if n is not None and n < NO_LIMIT)


def _default_text(field: msgspec.structs.FieldInfo) -> str:
    if field.required:
        return "required"
    made = field.default_factory is not msgspec.NODEFAULT
    value: Any = field.default_factory() if made else field.default
    if isinstance(value, Struct) or value in (None, "", [], {}):
        return ""
    return f"`{value if isinstance(value, str) else json.dumps(value)}`"
