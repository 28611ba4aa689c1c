"""TensorFlow Serving's command line."""

import os
from collections.abc import Iterator, Sequence
from typing import Any

from serving.config.base import suggest
from serving.config.server import ServerConfig
from serving.errors import invalid

FLAGS = {name: field for name, field in ServerConfig.model_fields.items() if name != "models"}


def parse(arguments: Sequence[str]) -> tuple[dict[str, Any], list[str]]:
    """The values given, and a complaint about each argument that is no flag. The later one wins."""
    values: dict[str, Any] = {}
    unknown = []
    rest = list(reversed(arguments))
    while rest:
        argument = rest.pop()
        name, equals, value = argument.removeprefix("--").partition("=")
        if not argument.startswith("--") or name not in FLAGS:
            shown = argument.partition("=")[0]
            unknown.append(f"Unknown flag {shown}.{suggest(shown, (f'--{n}' for n in FLAGS))}")
            continue
        if FLAGS[name].annotation in (bool, bool | None) and not equals:
            value = rest.pop() if rest and rest[-1].lower() in ("true", "false") else "true"
        elif not equals:
            if not rest or rest[-1].startswith("--"):
                raise invalid(f"--{name} needs a value: --{name}=VALUE.")
            value = rest.pop()
        # The processes that read these do not share this one's working directory.
        if ServerConfig.kind(name) == "path" and value and "://" not in value:
            value = os.path.abspath(os.path.expanduser(value))
        values[name] = value
    return values, unknown


def table() -> Iterator[tuple[str, str, str]]:
    """Each flag, its default and its meaning."""
    prefixes = {"ignored": "No effect: ", "refused": "Refused: "}
    for name, field in FLAGS.items():
        prefix, default = prefixes.get(ServerConfig.kind(name), ""), field.default
        if isinstance(default, tuple):
            default = ",".join(default)
        shown = "" if default is None or prefix else str(default).lower()
        yield f"--{name}", shown, f"{prefix}{field.description}{'.' if prefix else ''}"
