"""Builds the OpenAPI document from the endpoints' structs and the pipelines' arguments."""

import re
from collections.abc import Callable
from importlib.metadata import version
from typing import Any
from urllib.parse import quote

import msgspec

from ..orchestrator.observer import Observer
from ..stages.options.schemas import Schema
from .call import Call
from .endpoint import JSON, Endpoint
from .errors import ErrorBody
from .routes.native import Generation, input_schemas, parameter_schemas
from .service import Service

_REFERENCE = "#/components/schemas/{name}"


def document(call: Call, endpoints: list[Endpoint]) -> dict[str, Any]:
    services = call.covered()
    names = [service.model for service in services]
    bodies = {endpoint.body for endpoint in endpoints if endpoint.body}
    _, schemas = msgspec.json.schema_components([ErrorBody, *bodies], ref_template=_REFERENCE)
    _fit_to_pipelines(services, schemas, needs_model=not call.server.only)
    paths: dict[str, dict[str, Any]] = {}
    for endpoint in endpoints:
        path = endpoint.path.replace(":path}", "}")
        operation = _operation(endpoint, path, _stage_names(services))
        if endpoint.model_in_query and not call.server.only:
            model = {"name": "model", "in": "query", "required": True, "schema": {"enum": names}}
            operation["parameters"].append(model)
        if call.server.access.has_key(endpoint.key):
            operation["security"] = [{endpoint.key: []}]
        paths.setdefault(path, {})[endpoint.method.lower()] = operation
    keys = {name: {"type": "http", "scheme": "bearer"} for name in ("api", "admin")}
    prefix = call.http.scope.get("root_path")
    return {
        "openapi": "3.1.0",
        "info": {"title": f"omnistage: {', '.join(names)}", "version": version("omnistage")},
        **({"servers": [{"url": quote(prefix)}]} if prefix else {}),
        "paths": paths,
        "components": {"schemas": schemas, "securitySchemes": keys},
    }


def _object(properties: dict[str, Schema], is_open: bool = False) -> Schema:
    return {"type": "object", "properties": properties, "additionalProperties": is_open}


def _stage_names(services: list[Service]) -> Schema:
    return {"enum": [*{name: 0 for each in services for name in each.observer.config.stages}]}


def _params(observer: Observer) -> Schema:
    stages = {
        name: _object(parameter_schemas(observer, name), observer.ready(name).signature.takes_any)
        for name in observer.config.stages
    }
    return _object(stages)


def _inputs(observer: Observer) -> Schema:
    return _object(input_schemas(observer), observer.config.graph.request_inputs is None)


def _fit_to_pipelines(services: list[Service], schemas: dict[str, Any], needs_model: bool) -> None:
    """Replace the open-ended `params`, `model`, `inputs` and `outputs` with the pipelines' own."""

    def of_each(describe: Callable[[Observer], Schema]) -> list[Schema]:
        return [
            describe(s.observer) | ({"title": s.model} if needs_model else {}) for s in services
        ]

    params = of_each(_params)
    schemas["Params"] = {"anyOf": params} if params[1:] else params[0]
    for schema in schemas.values():
        fields = schema.get("properties", {})
        if "params" in fields and "seed" in fields:
            fields["params"] = {"$ref": _REFERENCE.format(name="Params")}
            fields["model"] = {"enum": [service.model for service in services]}
            schema["required"] += ["model"] * needs_model
    own = schemas[Generation.__name__]["properties"]
    own["inputs"] = {"anyOf": [{"type": "string"}, *of_each(_inputs)]}
    outputs = {name: 0 for each in services for name in each.observer.config.graph.stages}
    own["outputs"] = {"type": ["array", "null"], "items": {"enum": [*outputs]}, "minItems": 1}


def _operation(endpoint: Endpoint, path: str, stage_names: Schema) -> dict[str, Any]:
    def content(types: Any, name: str | None = None) -> dict[str, Any]:
        about = {"schema": {"$ref": _REFERENCE.format(name=name)}} if name else {}
        return dict.fromkeys(types, about)

    known, parameters = {"stage": stage_names}, []
    for name in re.findall(r"{(\w+)}", path):
        schema = known.get(name, {"type": "string"})
        parameters.append({"name": name, "in": "path", "required": True, "schema": schema})
    if endpoint.query:
        fields = msgspec.json.schema(endpoint.query)["$defs"][endpoint.query.__name__]["properties"]
        parameters += [{"name": k, "in": "query", "schema": v} for k, v in fields.items()]
    error = content([JSON], None if endpoint.key == "none" else ErrorBody.__name__)
    operation: dict[str, Any] = {
        "summary": endpoint.summary,
        "operationId": "_".join([endpoint.method.lower(), *re.findall(r"[a-z0-9_]+", path)]),
        "parameters": parameters,
        "responses": {
            "200": {"description": "Done", "content": content(endpoint.gives)},
            "default": {"description": "Refused, or failed", "content": error},
        },
    }
    if endpoint.body:
        types = ["multipart/form-data", JSON] if endpoint.takes_forms else [JSON]
        operation["requestBody"] = {"content": content(types, endpoint.body.__name__)}
    return operation
