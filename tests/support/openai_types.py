"""Validates answers against the openai package's types, which its client does not do."""

import json

from pydantic import TypeAdapter


def strictly(kind, data):
    """Return JSON data as `kind`, a model or a union. A missing or mistyped field raises."""
    return TypeAdapter(kind).validate_json(json.dumps(data), strict=True)
