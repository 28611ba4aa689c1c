"""The commands that talk to a running server, through its REST port."""

import json
import os
import ssl
import sys
import time
import urllib.error
import urllib.request
from argparse import Namespace
from collections.abc import Iterator, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlsplit

from deployments.environment import token_file
from serving.errors import Code, ServingError, invalid
from serving.logs import printable
from serving.protocol.tfs.sample import sample_body

_CODES = {400: Code.INVALID_ARGUMENT, 401: Code.UNAUTHENTICATED}


def _token(args: Namespace) -> str:
    path, url = args.token_file, urlsplit(args.url)
    if path is None:
        given, path = os.environ.get("TENSERVE_TOKEN", ""), token_file(url.port or 0)
        if given or url.hostname not in ("127.0.0.1", "localhost", "::1") or not path.exists():
            return given
    lines = map(str.strip, path.read_text("utf-8-sig").splitlines())
    return next((line for line in lines if line and not line.startswith("#")), "")


def _client_context(cert_file: Path) -> ssl.SSLContext:
    context = ssl.create_default_context()
    try:
        context.load_cert_chain(cert_file)
    except OSError as error:
        raise invalid(f"--cert_file must hold a PEM certificate and its key: {error}") from error
    return context


def _send(args: Namespace, path: str, body: bytes | None = None, seconds: float = 60) -> Any:
    request = urllib.request.Request(args.url.rstrip("/") + path, body)
    if token := _token(args):
        request.add_unredirected_header("Authorization", f"Bearer {token}")
    context = _client_context(args.cert_file) if args.cert_file else None
    # A proxy from the environment would be shown the token.
    direct = urllib.request.build_opener(
        urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=context)
    )
    try:
        with direct.open(request, timeout=seconds) as reply:
            return json.load(reply)
    except urllib.error.HTTPError as error:
        is_json = error.headers.get_content_type() == "application/json"
        message = json.load(error)["error"] if is_json else f"{args.url} answered {error.code}."
        if error.code == 401:
            state = "wrong" if token else "missing"
            message = f"The key is {state}. Give it by --token_file or TENSERVE_TOKEN."
        code = _CODES.get(error.code, Code.UNKNOWN)
        raise ServingError(code, " ".join(message.split())) from error
    except OSError as error:
        hint = "See --url."
        if not isinstance(getattr(error, "reason", None), ConnectionRefusedError):
            hint += " A port with TLS needs https://, and may need --cert_file."
        raise ServingError(
            Code.UNAVAILABLE, f"No server answers at {args.url}: {error}. {hint}"
        ) from error


def _admin_path(args: Namespace) -> str:
    return f"/admin/models/{quote(args.model or '', safe='')}"


def _model_path(args: Namespace) -> str:
    path = f"/v1/models/{quote(args.model, safe='')}"
    if args.version is not None:
        return f"{path}/versions/{args.version}"
    return f"{path}/labels/{quote(args.label, safe='')}" if getattr(args, "label", None) else path


def _table(rows: Sequence[Sequence[object]]) -> None:
    cells = [[printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print("  ".join(map(str.ljust, row, widths)).rstrip())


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


def _notes(model: dict[str, Any]) -> Iterator[str]:
    yield from model["warnings"]
    for key in model["overrides"]:
        yield f"an operator's decision overrides {key}"
    for each in model["versions"]:
        for number, shard in enumerate(each.get("shards", ()), 1):
            size = (shard["memory_bytes"] or 0) / 1e6
            yield f"version {each['version']}, shard {number}: {shard['state']}, {size:.0f} MB"
        yield from (f"version {each['version']}, {line}" for line in each["placement"])
        for name, facts in each["signatures"].items():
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
            rows.append([model["name"], *["-"] * 7, "no version found"])
        notes += [f"{model['name']}: {note}" for note in _notes(model)]
    _table(
        [
            ("MODEL", "VERSION", "STATE", "SHARE", "LABELS", "REPLICAS", "DEVICE", "MEMORY", "WHY"),
            *rows,
        ]
    )
    for note in notes:
        print(printable(note))


def status(args: Namespace) -> None:
    _show(args, _send(args, _admin_path(args)))


def history(args: Namespace) -> None:
    document = _send(args, f"{_admin_path(args)}/history")
    if args.json:
        print(json.dumps(document, indent=2))
        return
    events = [
        (f"{datetime.fromtimestamp(e['at']):%F %T}", e["what"], e["why"])
        for e in document["history"]
    ]
    _table([("WHEN", "WHAT", "WHY"), *events])


def _decide(args: Namespace, **fields: object) -> None:
    body = json.dumps(fields | {"reason": args.reason}).encode()
    _show(args, _send(args, f"{_admin_path(args)}/{args.command}", body, seconds=3600))


def label(args: Namespace) -> None:
    _decide(args, label=args.label, version=args.version)


def split(args: Namespace) -> None:
    shares = {
        key: share.removesuffix("%")
        for key, _, share in (each.rpartition("=") for each in args.shares)
    }
    if "" in shares or len(shares) != len(args.shares):
        raise invalid("Give each version or label once, with its share, as in 1=80 2=20.")
    _decide(args, shares=shares)


def promote(args: Namespace) -> None:
    _decide(args, version=args.version)


rollback = promote


def _body(text: str) -> bytes:
    if text == "-":
        return sys.stdin.buffer.read()
    return Path(text[1:]).read_bytes() if text.startswith("@") else text.encode()


def _sample(args: Namespace) -> str:
    metadata = _send(args, f"{_model_path(args)}/metadata")
    return json.dumps(sample_body(metadata["metadata"]["signature_def"]["signature_def"]))


def predict(args: Namespace) -> None:
    if args.body is None:
        print(_sample(args))
    else:
        print(json.dumps(_send(args, f"{_model_path(args)}:predict", _body(args.body))))


def wait(args: Namespace) -> None:
    deadline, said = time.monotonic() + args.timeout, ""
    while why := _why_not_available(args):
        if time.monotonic() > deadline:
            raise ServingError(Code.DEADLINE_EXCEEDED, f"After {args.timeout:g} s: {why}")
        if why != said:
            print(printable(f"Waiting: {(said := why)}"), file=sys.stderr)
        time.sleep(0.25)
    try:
        _send(args, f"{_model_path(args)}:predict", _body(args.body or _sample(args)))
    except ServingError as error:
        hint = "" if args.body else " If the model needs real inputs, give them with --body."
        raise ServingError(
            error.code, f"It is available, but a predict failed: {error}{hint}"
        ) from error
    print(
        json.dumps({"available": True})
        if args.json
        else printable(f"{args.model} is available, and answers.")
    )


def _why_not_available(args: Namespace) -> str:
    try:
        model = _send(args, _admin_path(args))
    except ServingError as error:
        if error.code is Code.UNAUTHENTICATED:
            raise
        return error.message
    wanted = [each for each in model["versions"] if args.version in (None, each["version"])]
    if any(each["state"] == "AVAILABLE" for each in wanted):
        return ""
    why = " ".join(
        [f"version {v['version']} is {v['state']}. {v['reason']}" for v in wanted]
        + model["warnings"]
    )
    if args.version is not None and wanted and wanted[0]["state"] == "REJECTED":
        raise ServingError(Code.FAILED_PRECONDITION, why)
    return why or "there is no such version."
