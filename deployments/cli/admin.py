"""The commands that show and decide what a running server serves."""

import json
from argparse import Namespace
from collections.abc import Iterator
from datetime import datetime
from typing import Any
from urllib.parse import urlencode

from deployments.cli.http import admin_path, print_table, send
from serving.errors import invalid
from serving.logs import printable

_PAGE, _DETAILED = 50, 10
_FIRST = {"filter": "", "offset": 0, "limit": _PAGE}  # For which --json gives all that are loaded.


def _version_row(model: dict[str, Any], each: dict[str, Any]) -> list[object]:
    labels = ",".join(label for label, v in model["labels"].items() if v == each["version"])
    share, replicas = f"{each['share']:.0%}" if each["share"] else "", len(each["replicas"])
    memory = f"{each['memory_bytes'] / 1e6:.0f} MB{' shared' * each['shared']}" if replicas else ""
    return [
        each["version"],
        each["state"],
        share,
        labels,
        replicas,
        each["device"],
        memory,
        each["reason"],
    ]


def _describe_signature(facts: dict[str, str]) -> str:
    if facts["effect"]:
        return f"writes state ({facts['effect']}), so calls are never joined, repeated or copied"
    return {
        "proven": "rows are proven independent",
        "mixes rows": "mixes rows ({why}), so calls are never joined",
        "unknown": "it is unknown whether rows are independent ({why})",
    }[facts["rows"]].format_map(facts)


def _notes(model: dict[str, Any], detailed: bool) -> Iterator[str]:
    yield from model["warnings"]
    for key in model["overrides"]:
        yield f"an operator's decision overrides {key}"
    for each in model["versions"]:
        for number, shard in enumerate(each.get("shards", ()), 1):
            size = (shard["memory_bytes"] or 0) / 1e6
            yield f"version {each['version']}, shard {number}: {shard['state']}, {size:.0f} MB"
        yield from (f"version {each['version']}, {line}" for line in each["placement"])
        for name, facts in each["signatures"].items() if detailed else ():
            yield f"version {each['version']}, {name}: {_describe_signature(facts)}"
    if trial := model["rollout"]:
        yield f"version {trial['version']} is in {trial['stage']}"


def _show(args: Namespace, document: dict[str, Any]) -> None:
    if args.json:
        print(json.dumps(document, indent=2))
        return
    rows, notes = [], document["warnings"] if "models" in document else []
    for model in document.get("models", [document]):
        rows += [[model["name"], *_version_row(model, each)] for each in model["versions"]]
        if not model["versions"]:
            rows.append(
                [
                    model["name"],
                    *["-"] * 7,
                    "no version found" if model["loaded"] else "loads on demand",
                ]
            )
        notes += [
            f"{model['name']}: {note}"
            for note in _notes(model, len(document.get("models", ())) <= _DETAILED)
        ]
    print_table(
        [
            ("MODEL", "VERSION", "STATE", "SHARE", "LABELS", "REPLICAS", "DEVICE", "MEMORY", "WHY"),
            *rows,
        ]
    )
    for note in notes:
        print(printable(note))


def status(args: Namespace) -> None:
    page = {"filter": args.filter, "offset": (args.page - 1) * _PAGE, "limit": _PAGE}
    document = send(
        args,
        admin_path(args)
        + f"?{urlencode(page)}" * (not args.model and not (args.json and page == _FIRST)),
    )
    _show(args, document)
    if not args.json and document.get("total", 0) > _PAGE:
        pages = -(-document["total"] // _PAGE)
        print(
            f"Page {args.page} of {pages}, of {document['total']} models. See --page and --filter."
        )


def history(args: Namespace) -> None:
    document = send(args, f"{admin_path(args)}/history")
    if args.json:
        print(json.dumps(document, indent=2))
        return
    events = [
        (f"{datetime.fromtimestamp(e['at']):%F %T}", e["what"], e["why"])
        for e in document["history"]
    ]
    print_table([("WHEN", "WHAT", "WHY"), *events])


def _decide(args: Namespace, **fields: object) -> None:
    body = json.dumps(fields | {"reason": args.reason}).encode()
    _show(args, send(args, f"{admin_path(args)}/{args.command}", body, seconds=3600))


def _version(args: Namespace) -> int | None:
    if None not in (args.number, args.version) and args.number != args.version:
        raise invalid("Give the version once.")
    version: int | None = args.version if args.number is None else args.number
    return version


def label(args: Namespace) -> None:
    _decide(args, label=args.label, version=_version(args))


def split(args: Namespace) -> None:
    shares = {
        key: share.removesuffix("%")
        for key, _, share in (each.rpartition("=") for each in args.shares)
    }
    if "" in shares or len(shares) != len(args.shares):
        raise invalid("Give each version or label once, with its share, as in 1=80 2=20.")
    _decide(args, shares=shares)


def promote(args: Namespace) -> None:
    _decide(args, version=_version(args))


rollback = promote
