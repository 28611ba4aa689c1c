"""The commands that call a model: predict, wait and profile."""

import json
import os
import sys
import time
from argparse import Namespace
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import Any

from deployments.cli.http import admin_path, model_path, print_table, send
from serving.errors import Code, ServingError, invalid
from serving.logs import printable
from serving.protocol.tfs.sample import sample_body

_SLOWEST = 10


def _given_body(text: str) -> bytes:
    if text == "-":
        return sys.stdin.buffer.read()
    if not text.lstrip().startswith(("@", "{")) and (
        os.path.exists(text) or text.lower().endswith(".json")
    ):
        raise invalid(f"To send that file, write @{text}")
    return Path(text[1:]).expanduser().read_bytes() if text.startswith("@") else text.encode()


def _signatures(args: Namespace) -> dict[str, Any]:
    metadata = send(args, f"{model_path(args)}/metadata")
    return dict(metadata["metadata"]["signature_def"]["signature_def"])


def bodies(args: Namespace) -> list[bytes]:
    """The one that is given, or else the version's warmup records, or else a made-up one."""
    if args.body:
        return [_given_body(args.body)]
    with suppress(ServingError):  # They hold payloads, and need the admin token.
        if found := send(args, f"{admin_path(args)}/warmup?version={_version(args)}")["bodies"]:
            return [each.encode() for each in found]
    return [json.dumps(sample_body(_signatures(args))).encode()]


def _version(args: Namespace) -> str:
    return str(send(args, f"{model_path(args)}/metadata")["model_spec"]["version"])


def verb(args: Namespace, body: bytes) -> str:
    """Predict, unless the body has `examples`."""
    with suppress(ValueError, TypeError, LookupError):
        if "examples" in (document := json.loads(body)):
            outputs = _signatures(args)[document.get("signature_name") or "serving_default"][
                "outputs"
            ]
            return "regress" if "outputs" in outputs else "classify"
    return "predict"


def _call(args: Namespace, body: bytes) -> Any:
    return send(args, f"{model_path(args)}:{verb(args, body)}", body)


def predict(args: Namespace) -> None:
    found = (
        sample_body(_signatures(args)) if args.body is None else _call(args, _given_body(args.body))
    )
    print(json.dumps(found))


def wait(args: Namespace) -> None:
    deadline, said, quiet_until = time.monotonic() + args.timeout, "", 0.0
    given = args.body and _given_body(args.body)
    while why := _why_not_available(args):
        if time.monotonic() > deadline:
            raise ServingError(Code.DEADLINE_EXCEEDED, f"After {args.timeout:g} s: {why}")
        if why != said and time.monotonic() > quiet_until:  # A rollout's counts keep changing.
            said, quiet_until = why, time.monotonic() + 3
            print(printable(f"Waiting: {why.strip()}"), file=sys.stderr)
        time.sleep(0.25)
    try:
        if not args.no_predict:
            _call(args, given or bodies(args)[0])
    except ServingError as error:
        hint = "" if args.body else " Give real inputs with --body, or add --no_predict."
        raise ServingError(
            error.code, f"It is available, but a predict failed: {error}{hint}"
        ) from error
    text = f"{args.model} is available{'' if args.no_predict else ', and answers'}."
    print(json.dumps({"available": True}) if args.json else printable(text))


def _why_not_available(args: Namespace) -> str:
    try:
        model = send(args, admin_path(args))
    except ServingError as error:
        if error.code is Code.UNAUTHENTICATED:
            raise
        return error.message
    wanted = [each for each in model["versions"] if args.version in (None, each["version"])]
    states = {each["state"] for each in wanted}
    if states & {"AVAILABLE", "UNLOADED"}:
        return ""
    why = " ".join(
        [f"version {v['version']} is {v['state']}. {v['reason']}" for v in wanted]
        + model["warnings"]
    )
    if args.version is not None and wanted and wanted[0]["state"] in ("REJECTED", "FAILED"):
        raise ServingError(Code.FAILED_PRECONDITION, why)
    if "FAILED" in states and states <= {"FAILED", "REJECTED", "END"}:
        raise ServingError(Code.FAILED_PRECONDITION, why)
    return why or "there is no such version."


def profile(args: Namespace) -> None:
    body = bodies(args)[0]
    found = send(
        args,
        f"{admin_path(args)}/profile?version={_version(args)}&verb={verb(args, body)}",
        body,
        600,
    )
    if args.trace:
        args.trace.write_text(json.dumps({"traceEvents": list(map(_event, found["ops"]))}))
    if args.json:
        print(json.dumps(found, indent=2))
        return
    total = sum(found["stages_ms"].values())
    print(
        printable(
            "Version {version}, {signature}: {:.2f} ms, the median of {runs} calls".format(
                total, **found
            )
        )
    )
    print_table(
        [
            ("STAGE", "MS", "SHARE"),
            *[(k, f"{v:.3f}", f"{v / total:.0%}") for k, v in found["stages_ms"].items()],
        ]
    )
    if found["ops"]:
        _show_ops(found["ops"])


def _show_ops(ops: list[dict[str, Any]]) -> None:
    print("\nOne traced run, all on TensorFlow:")
    total = sum(each["micros"] for each in ops) or 1
    for title, key in ("KIND OF OP", "kind"), ("OP", "name"):
        times = defaultdict[str, list[int]](list)
        for each in ops:
            times[each[key]].append(each["micros"])
        slowest = sorted(times.items(), key=lambda item: -sum(item[1]))[:_SLOWEST]
        rows = [
            (name[-70:], len(t), f"{sum(t) / 1e3:.3f}", f"{sum(t) / total:.0%}")
            for name, t in slowest
        ]
        print_table([(title, "RUNS", "MS", "SHARE"), *rows])
        print()


def _event(op: dict[str, Any]) -> dict[str, Any]:
    """In Chrome's trace format, which Perfetto opens."""
    place = {"pid": 1, "tid": op["thread"], "ts": op["start_micros"], "dur": op["micros"]}
    return {"ph": "X", "name": op["kind"], "args": {"op": op["name"]}, **place}
