"""Finds loaders and sources by their entry points."""

from functools import cache
from importlib.metadata import EntryPoint, entry_points
from typing import Any


@cache
def installed(group: str) -> dict[str, EntryPoint]:
    return {entry.name: entry for entry in entry_points(group=group)}


def load(group: str, name: str) -> Any:
    return installed(group)[name].load()
