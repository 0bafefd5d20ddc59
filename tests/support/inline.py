"""Builds inline stages from the functions in inline_steps.py."""

from pathlib import Path

STEPS = Path(__file__).with_name("inline_steps.py")


def step(name, **options):
    return {"type": "function", "call": f"{STEPS}:{name}", "inline": True, **options}


def chunks(source, **edge):
    return {"pieces": {"from": f"{source}.value", "stream": "chunk", **edge}}


def each(source):
    return {"from": source, "each": True}
