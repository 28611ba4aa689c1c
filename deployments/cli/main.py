"""The two commands' arguments. Each subcommand imports what it needs, so that all start quickly."""

import argparse
import importlib
import os
import socket
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from urllib.parse import urlsplit

from serving.errors import CANNOT_START, ServingError, invalid
from serving.logs import printable


def tenserve() -> int:
    if sys.argv[1:2] == ["serve"]:
        return _reporting(lambda: _serve(sys.argv[2:], drop_in=False), CANNOT_START)
    args = _parser().parse_args()
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    command = getattr(importlib.import_module(f"deployments.cli.{args.module}"), args.command)
    return _reporting(lambda: int(command(args) or 0), 1)


def tensorflow_model_server() -> int:
    return _reporting(lambda: _serve(sys.argv[1:], drop_in=True), CANNOT_START)


def _reporting(command: Callable[[], int], failure: int) -> int:
    try:
        return command()
    except (ServingError, OSError) as error:
        print(f"error: {printable(str(error))}", file=sys.stderr)
        return failure
    except KeyboardInterrupt:
        return 130


def _serve(arguments: Sequence[str], drop_in: bool) -> int:
    from deployments.cli.serve import serve
    from serving.config import flags
    from serving.config.server import ServerConfig

    if {"--help", "-h"} & set(arguments):
        print(flags.help_text("tensorflow_model_server" if drop_in else "tenserve serve"))
        return 0
    if {"--version", "--version=true", "--version=1"} & set(arguments):
        print(f"tenserve {version('tenserve')}\nTensorFlow Library: {version('tensorflow')}")
        return 0
    values, unknown = flags.parse([each for each in arguments if not each.startswith("--version=")])
    if unknown and not drop_in:
        raise invalid(unknown[0])
    if drop_in:
        everywhere = "::" if socket.has_dualstack_ipv6() else "0.0.0.0"
        values = {"host": everywhere, "rest_api_port": 0, "wait_for_models": True} | values
    # In a container or on a cluster, a folder in this user's home would not last.
    has_home = os.environ.get("XDG_STATE_HOME") or os.access(os.path.expanduser("~"), os.X_OK)
    if has_home and "TENSERVE_IMAGE" not in os.environ and not values.get("ray_address"):
        home = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
        values.setdefault("state_dir", str(Path(home, "tenserve").absolute()))
    return serve(ServerConfig.read(values), drop_in, [f"{each} It is skipped." for each in unknown])


def _url(text: str) -> str:
    url = text if "://" in text else f"http://{text}"
    with suppress(ValueError):
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return url
    raise argparse.ArgumentTypeError("give it as http://HOST:PORT or https://HOST:PORT")


def _positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError("give a whole number above 0")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="tenserve", description="TensorFlow Serving's APIs, on Ray Serve."
    )
    parser.add_argument("--version", action="version", version=f"tenserve {version('tenserve')}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    commands.add_parser("serve", help="run a server (see `tenserve serve --help`)")

    def command(name: str, module: str, text: str, *positional: str) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=text, description=text)
        sub.set_defaults(module=module)
        for each in positional:
            sub.add_argument(each.rstrip("?*+"), nargs=each[-1] if each[-1] in "?*+" else None)
        if module != "files":
            url = os.environ.get("TENSERVE_URL", "http://127.0.0.1:8501")
            sub.add_argument(
                "--url", type=_url, default=url, help="the REST port (default: %(default)s)"
            )
            sub.add_argument(
                "--token_file",
                type=Path,
                help="the admin token or an API key; a local server's is found unasked",
            )
            sub.add_argument(
                "--cert_file", type=Path, help="a client certificate and its key, as one PEM file"
            )
            sub.add_argument("--json", action="store_true", help="print JSON")
        return sub

    command(
        "check",
        "files",
        "validate a model config or serve.yaml, and say what it would serve",
        "file",
    )
    command("convert", "files", "print a text proto config as YAML", "file")
    publish = command(
        "publish",
        "files",
        "copy an export or a .keras file into a base path as a new version",
        "export",
        "base_path",
    )
    publish.add_argument("--version", type=int, help="default: the next number")
    publish.add_argument("--model_platform", help="default: told by the files")
    publish.add_argument("--delta", action="store_true", help="of a table, store only what changed")
    publish.add_argument(
        "--base", type=int, help="the version that a delta builds on; default: the newest"
    )
    warmup = command(
        "warmup",
        "files",
        "write an export's warmup file from REST bodies or request logs",
        "export",
        "requests+",
    )
    warmup.add_argument("--force", action="store_true", help="replace a warmup file")
    for sub in (publish, warmup):
        sub.add_argument("--saved_model_tags", default="serve")

    status = command(
        "status", "admin", "versions, labels, shares, and why anything is not serving", "model?"
    )
    status.add_argument("--filter", default="", help="only models with this in their names")
    status.add_argument("--page", type=_positive, default=1, help="of 50 models")
    command("history", "admin", "what was decided about a model, when and why", "model")
    wait = command("wait", "calls", "exit with 0 once a version is available and answers", "model")
    wait.add_argument("--timeout", type=float, default=600, help="seconds (default: %(default)s)")
    wait.add_argument("--no_predict", action="store_true", help="do not call it")
    profile = command("profile", "calls", "show where a call's time goes, down to the ops", "model")
    profile.add_argument("--trace", type=Path, help="write the ops to this file, for Perfetto")
    bench = command(
        "bench", "bench", "load a model at rising concurrency, and name the limit", "model"
    )
    bench.add_argument("--seconds", type=float, default=3, help="for each level (default: 3)")
    bench.add_argument("--clients", type=_positive, default=64, help="the last level (default: 64)")
    for sub in (wait, profile, bench):
        sub.add_argument("--body", help="JSON, or @FILE; default: warmup records, or a made-up one")
    predict = command(
        "predict", "calls", "send a body (JSON, @FILE or -), or print an example", "model", "body?"
    )
    predict.add_argument("--label")
    label = command(
        "label",
        "admin",
        "point a label at a version; with none, back at the config's",
        "model",
        "label",
    )
    split = command(
        "split",
        "admin",
        "divide traffic, as in 1=80 2=20; with none, as the config does",
        "model",
        "shares*",
    )
    promote = command(
        "promote", "admin", "make the candidate, or a given version, the serving one", "model"
    )
    rollback = command(
        "rollback", "admin", "go back to the previous version, or a given one", "model"
    )
    for sub in (wait, predict, profile, bench, label, promote, rollback):
        sub.add_argument("--version", type=int)
    for sub in (label, promote, rollback):
        sub.add_argument("number", type=int, nargs="?", metavar="version", help="or --version")
    for sub in (label, split, promote, rollback):
        sub.add_argument("--reason", default="", help="for the history")
    return parser
