"""Builds the OpenAPI document from the endpoints' structs and this pipeline's arguments."""

import re
from importlib.metadata import version
from typing import Any

import msgspec

from ..stages.options.schemas import Schema
from .endpoint import JSON, Endpoint
from .errors import ErrorBody
from .routes.native import Generation, input_schemas, parameter_schemas
from .service import Service

_REFERENCE = "#/components/schemas/{name}"


def document(service: Service, endpoints: list[Endpoint]) -> dict[str, Any]:
    bodies = {endpoint.body for endpoint in endpoints if endpoint.body}
    _, schemas = msgspec.json.schema_components([ErrorBody, *bodies], ref_template=_REFERENCE)
    _fit_to_pipeline(service, schemas)
    paths: dict[str, dict[str, Any]] = {}
    for endpoint in endpoints:
        path = endpoint.path.replace(":path}", "}")
        paths.setdefault(path, {})[endpoint.method.lower()] = _operation(service, endpoint, path)
    keys = {name: {"type": "http", "scheme": "bearer"} for name in ("api", "admin")}
    return {
        "openapi": "3.1.0",
        "info": {"title": f"omnistage: {service.model}", "version": version("omnistage")},
        "paths": paths,
        "components": {"schemas": schemas, "securitySchemes": keys},
    }


def _object(properties: dict[str, Schema], is_open: bool = False) -> Schema:
    return {"type": "object", "properties": properties, "additionalProperties": is_open}


def _fit_to_pipeline(service: Service, schemas: dict[str, Any]) -> None:
    """Replace the open-ended `params`, `model`, `inputs` and `outputs` with this pipeline's."""
    observer, config, stages = service.observer, service.observer.config, {}
    for name in config.stages:
        stages[name] = _object(
            parameter_schemas(observer, name), observer.ready(name).signature.takes_any
        )
    schemas["Params"] = _object(stages)
    for schema in schemas.values():
        fields = schema.get("properties", {})
        if "params" in fields and "seed" in fields:
            fields["params"] = {"$ref": _REFERENCE.format(name="Params")}
            fields |= {"model": {"enum": [service.model]}} if "model" in fields else {}
    own = schemas[Generation.__name__]["properties"]
    inputs = _object(input_schemas(observer), config.graph.request_inputs is None)
    own["inputs"] = {"anyOf": [{"type": "string"}, inputs]}
    own["outputs"] = {"type": ["array", "null"], "items": {"enum": [*config.stages]}, "minItems": 1}


def _operation(service: Service, endpoint: Endpoint, path: str) -> dict[str, Any]:
    def content(types: Any, name: str | None = None) -> dict[str, Any]:
        about = {"schema": {"$ref": _REFERENCE.format(name=name)}} if name else {}
        return dict.fromkeys(types, about)

    known, parameters = {"stage": {"enum": [*service.observer.config.stages]}}, []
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
    if service.access.has_key(endpoint.key):
        operation["security"] = [{endpoint.key: []}]
    return operation
