"""The tables of the server's routes and metrics."""

from collections.abc import Iterable
from functools import partial

from prometheus_client import Metric

from omnistage import Result, Usage, create_app
from omnistage.orchestrator.observe.timings import ObservedRequest, Timing
from omnistage.server.endpoint import Endpoint
from omnistage.server.routes import ENDPOINTS

from .markdown import names, table


def routes() -> str:
    """Return every endpoint but the admin routes, with the first line of its docstring."""
    rows = [
        (_route(each), each.summary, _takes(each), "No key" * (each.key == "none"))
        for each in ENDPOINTS
        if each.key != "admin"
    ]
    return table(("Route", "Does", "Takes", "Access"), rows)


def admin_routes() -> str:
    """Return the admin routes, each with its fields and the orchestrator's method that it calls."""
    rows = []
    for each in ENDPOINTS:
        if each.key == "admin":
            assert isinstance(each.handler, partial)
            fields = each.body.__struct_fields__ if each.body else ()
            rows.append((_route(each), each.summary, names(fields), names(each.handler.args)))
    return table(("Route", "Does", "Fields", "Method"), rows)


def _route(endpoint: Endpoint) -> str:
    return f"`{endpoint.method} {endpoint.path.replace(':path}', '}')}`"


def _takes(endpoint: Endpoint) -> str:
    if endpoint.body:
        return "A form or JSON" if endpoint.takes_forms else "JSON"
    fields = endpoint.query.__struct_fields__ if endpoint.query else ()
    return names(f"?{name}" for name in (*fields, *["model"] * endpoint.model_in_query))


def metrics() -> str:
    """Return our metrics under the names that a scrape shows, with their help texts."""
    rows = []
    for family in _families():
        if not family.name.startswith("omnistage_"):
            continue
        if not family.samples:
            raise LookupError(f"{family.name} has no sample, so its labels are unknown: record one")
        name = family.name + "_total" * (family.type == "counter")
        labels = names(label for label in family.samples[0].labels if label != "le")
        rows.append((f"`{name}`", family.type, labels, family.documentation))
    return table(("Metric", "Kind", "Labels", "Meaning"), sorted(rows))


def _families() -> Iterable[Metric]:
    """Record one request on a server that is never started, since only samples have labels."""
    server = create_app("quickstart", api_keys=[]).server
    run = ObservedRequest(None)
    run.stats["writer"] = Timing(began_s=0, first_s=0, calls=1)
    run.usage["writer"] = Usage(1, 1, 2, 0)
    server.find(None).metrics.on_end("/v1/generate", run, Result("id", 0, {}, {}, {}, []))
    server.metrics.on_response("/v1/generate", 200, "")
    return server.metrics.registry.collect()
