"""Reads the Chrome trace files that profiles and timelines are written as."""

import json


def events(path, **wanted):
    everything = json.loads(path.read_text())["traceEvents"]
    return [each for each in everything if wanted.items() <= each.items()]


def inside(inner, outer):
    return outer["ts"] <= inner["ts"] and inner["ts"] + inner["dur"] <= outer["ts"] + outer["dur"]
