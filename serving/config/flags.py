"""TensorFlow Serving's command line."""

import os
import textwrap
from collections.abc import Iterator, Sequence
from typing import Any

from serving.config.base import suggest
from serving.config.server import ServerConfig
from serving.errors import invalid

FLAGS = {name: field for name, field in ServerConfig.model_fields.items() if field.description}
_USAGES = (
    "--model_name=NAME --model_base_path=PATH",
    "--model_config_file=FILE",
    "--model_root=PATH",
)
# By the first flag of each.
_GROUPS = {
    "--model_name": "Models",
    "--host": "Ports and protocols",
    "--ssl_config_file": "Security",
    "--max_request_bytes": "Limits",
    "--enable_batching": "Speed",
    "--ray_address": "Replicas and clusters",
    "--monitoring_config_file": "Metrics and logs",
    "--allow_version_labels_for_unavailable_models": "TensorFlow Serving's other flags",
}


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


def help_text(command: str) -> str:
    lines = [f"usage: {command} {each} [--flag=value ...]" for each in _USAGES]
    lines[1:] = [each.replace("usage:", "   or:") for each in lines[1:]]
    for name, default, text in table():
        lines += [f"\n{_GROUPS[name]}:"] if name in _GROUPS else []
        lines.append(f"  {name}={default}" if default else f"  {name}")
        lines += textwrap.wrap(
            text.replace("`", ""), 96, initial_indent=" " * 6, subsequent_indent=" " * 6
        )
    return "\n".join(lines)
