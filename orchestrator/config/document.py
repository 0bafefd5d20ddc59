"""The top-level keys of a config."""

import os
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Annotated, Any

from msgspec import Meta, Struct

from ...stages.options.common import Count, Size, StageOptions
from ...stages.options.launch import LauncherName
from ...stages.options.serving import ServeOptions
from ...stages.options.sessions import SessionOptions

if TYPE_CHECKING:  # These are plain data by the time that they are checked.
    Stages = Mapping[str, StageOptions | Mapping[str, Any] | Callable[..., Any]]
    Folder = str | os.PathLike[str]
else:
    Stages, Folder = dict[str, Any], str


class PipelineConfig(Struct, kw_only=True):
    """The top-level keys of a config. The fields' docstrings make up the config reference."""

    stages: Stages
    """The stages by name, in any acyclic graph. A name has up to 40 letters, digits, `_` and
    `-`."""
    outputs: list[str] | None = None
    """The stages in a result. The others still run, unless a request
    [names its own](pipelines.md#wanted-outputs). Default: every stage."""
    max_requests: Count = 65_536
    """Requests in the pipeline at once. One more gets `Overloaded`, or 429 over HTTP. While some
    tenants hold more than their [share](pipelines.md#fair-shares), others may exceed it by a
    quarter."""
    max_active: Count | None = None
    """Requests inside the graph at once; the others wait. The default doubles for a request that
    outranks one inside. Default: twice the sum of every replica's `max_batch_size`."""
    drain_timeout: Annotated[float, Meta(ge=0, le=1e8)] = 5
    """Seconds that requests get to finish on closing."""
    result_cache: Folder | None = None
    """A folder in which stages' outputs are [kept for reuse](result-cache.md)."""
    result_cache_size: Size | None = None
    """The most that folder holds. The least recently used outputs go first. Default: `10GiB`."""
    serve: ServeOptions | None = None
    """The HTTP server's routes, limits and permissions."""
    sessions: SessionOptions | None = None
    """The limits of [conversations](sessions.md)."""
    launcher: LauncherName | None = None
    """`ray` has [Ray](deployment.md#ray) place every stage that is not inline or attached.
    Default: `process`."""
