"""The tables of the Python API: signatures, each with the first paragraph of its docstring."""

import inspect
import re
from typing import Any

from msgspec import Struct

import omnistage

from .config import SECTION_OF
from .markdown import table

# The other classes that are not structs come from a method, so their constructors are private.
_CONSTRUCTED = (omnistage.Orchestrator, omnistage.SyncOrchestrator, omnistage.Audio)


def methods(name: str, variable: str) -> str:
    """Return a class's public methods and properties, as they are used on `variable`."""
    rows = []
    for attribute, member in vars(getattr(omnistage, name)).items():
        if isinstance(member, property):
            usage = f"{variable}.{attribute}"
        elif inspect.isfunction(member):
            usage = f"{_keyword(member)}{variable}.{attribute}{_parameters(member)}"
            usage += _returned(member)
        else:
            continue
        if not attribute.startswith("_"):
            rows.append((f"`{usage}`", _summary(member)))
    return table(("Call", "Does"), rows)


def public_names() -> str:
    """Return what `omnistage` exports, less the errors and the classes of the config reference."""
    rows = []
    for name in omnistage.__all__:
        value = getattr(omnistage, name)
        is_class = inspect.isclass(value)
        if value in SECTION_OF or (is_class and issubclass(value, Exception)):
            continue
        if is_class and issubclass(value, Struct):
            name += f"({', '.join(value.__struct_fields__)})"
        elif value in _CONSTRUCTED or not is_class:
            name += _parameters(value)
        rows.append((f"`{name}`", _summary(value)))
    return table(("Name", "Meaning"), rows)


def _keyword(function: Any) -> str:
    if inspect.isasyncgenfunction(inspect.unwrap(function)):  # under `asynccontextmanager`
        return "async with "
    return "await " * inspect.iscoroutinefunction(function)


def _parameters(function: Any) -> str:
    """Return the public parameters with their defaults, and without their annotations."""
    parameters = [
        each.replace(annotation=each.empty)
        for each in inspect.signature(function).parameters.values()
        if each.name != "self" and not each.name.startswith("_")
    ]
    return str(inspect.Signature(parameters))


def _returned(function: Any) -> str:
    """Return the annotation of a result without its modules' names, if the annotation says much."""
    kind = function.__annotations__["return"]
    text = re.sub(r"\w+\.", "", inspect.formatannotation(kind))
    is_vague = text in ("None", "list[None]") or text.startswith("~")  # "~T" is a type variable.
    return "" if is_vague or _keyword(function) == "async with " else f" -> {text}"


def _summary(value: Any) -> str:
    return " ".join((value.__doc__ or "").partition("\n\n")[0].split()).removesuffix(".")
