"""The commands that work on files, with no server: check, convert, publish and warmup."""

import importlib
import os
import shutil
import tempfile
import time
from argparse import Namespace
from pathlib import Path

from tqdm import tqdm

from serving.config import documents, model_file
from serving.config.models import ModelConfig
from serving.config.server import ServerConfig
from serving.config.settings import read_models, read_settings
from serving.core.record import Record
from serving.core.tensors import check_shapes
from serving.errors import ServingError, describe, invalid, redact, unusable
from serving.lifecycle import controller, explain, policy
from serving.lifecycle.state import Desired
from serving.loaders.base import WARMUP_FILE, LoadOptions
from serving.loaders.tensorflow.graph import Graph
from serving.loaders.tensorflow.saved_model import KERAS_SUFFIXES
from serving.logs import printable
from serving.protocol import json_document, tfrecord
from serving.protocol.codec import Codec, Served
from serving.protocol.codecs import CODECS
from serving.protocol.tfs import codecs, prediction_log
from serving.protocol.tfs.prediction_log import MAX_RECORDS
from serving.sources import delta
from serving.sources import publish as publishing
from serving.storage import read_small_file, write_atomically
from serving.watcher.preview import preview

_IMPORT_PATHS = "deployments.app:build", "deployments.app.build"


def check(args: Namespace) -> int:
    """Exits with 1 if the file is invalid, or a model would have nothing to serve."""
    config = _serve_config(args.file) or ServerConfig(model_config_file=args.file)
    settings = read_settings(config)
    wanted = [Desired(each, settings.load_options(each), config) for each in read_models(config)]
    if config.models:  # Only a Serve config shows whether there is a --state_dir.
        controller.check(settings, config.models)
    served = list(map(_check_model, wanted))
    print(f"{sum(served)} of {len(served)} models would be served.")
    return int(not all(served))


def _serve_config(url: str) -> ServerConfig | None:
    """The settings of tenserve's app, if the file is a Ray Serve config."""
    try:
        document = documents.from_yaml(documents.decode(read_small_file(url)))
        apps = list(document["applications"])
    except Exception:
        return None  # Reading it as a model config says what is wrong.
    for app in apps:
        if isinstance(app, dict) and app.get("import_path") in _IMPORT_PATHS:
            return ServerConfig.read(app.get("args") or {})
    raise invalid(f"{url} has no application with import_path: {_IMPORT_PATHS[0]}.")


def _check_model(desired: Desired) -> bool:
    config, model = desired.config, preview(desired)
    versions, aspired = (
        model.status.aspired,
        policy.aspire(model, model.record or Record(), (), time.time()),
    )
    whole = [version for version in versions if model.spec(version)]
    lines = [f"{config.name}: {redact(config.base_path)} ({config.model_platform})"]
    chosen = config.model_version_policy.model_dump(exclude_none=True) or {"latest": {}}
    for version in whole:
        why = [f"policy {next(iter(chosen))}"] * (version in aspired.by_policy)
        lines.append(f"  version {version}: {', '.join(why + explain.reasons(model, version))}")
    if own := config.model_fields_set & model_file.OWN_SETTINGS:
        lines.append(f"  settings: {config.model_dump_json(exclude_unset=True, include=own)}")
    lines += [f"  warning: {text}" for text in explain.warnings(model, 0)]
    print(*map(printable, lines), sep="\n")
    return bool(whole)


def convert(args: Namespace) -> None:
    print(model_file.to_yaml(read_models(ServerConfig(model_config_file=args.file))), end="")


def _options(args: Namespace) -> LoadOptions:
    return LoadOptions(
        tags=tuple(args.saved_model_tags.split(",")), prefer_tflite=args.command == "publish"
    )


def publish(args: Namespace) -> None:
    export, version, more = Path(args.export), args.version, ""
    base_path = args.base_path if "://" in args.base_path else str(Path(args.base_path).absolute())
    given = {
        "name": "m",
        "base_path": base_path,
        "model_platform": args.model_platform or "tensorflow",
    }
    config = ModelConfig.read(given)
    platform = args.model_platform and config.model_platform
    if args.base is not None and not args.delta:
        raise invalid("--base needs --delta.")
    with tempfile.TemporaryDirectory() as scratch:
        try:
            if args.delta:
                export, version, more = _make_delta(args, base_path, Path(scratch))
                sizes = publishing.export_files(export)
            else:
                if export.is_file() and export.suffix.lower() in KERAS_SUFFIXES:
                    export = _export_keras(export, Path(scratch, "export"))
                sizes = publishing.check_export(export, platform, _options(args))
            with tqdm(total=sum(sizes.values()), unit="B", unit_scale=True, disable=None) as bar:
                version = publishing.publish(export, sizes, base_path, version, bar.update)
        except Exception as error:  # Each store has its own.
            raise unusable(f"Nothing was published. {describe(error)}") from error
    print(f"Published version {version} to {redact(base_path)}{more}")


def _make_delta(args: Namespace, base_path: str, scratch: Path) -> tuple[Path, int, str]:
    """Its number is fixed now: after a version that came meanwhile, it would undo that one."""
    taken = publishing.taken_versions(base_path)
    base = max(taken, default=None) if args.base is None else args.base
    if base is None or base not in taken:
        which = "version" if base is None else f"version {base}"
        raise unusable(f"{redact(base_path)} has no {which} to be the base.")
    made = delta.make(Path(args.export), base_path, taken[base], scratch)
    text = f": {made.changed} rows changed and {made.removed} removed since version {base}"
    return made.export, max(taken) + 1 if args.version is None else args.version, text


def _export_keras(file: Path, target: Path) -> Path:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    os.environ["KERAS_BACKEND"] = "tensorflow"
    keras = importlib.import_module("keras")
    keras.saving.load_model(file, compile=False).export(str(target), verbose=False)
    return target


def warmup(args: Namespace) -> None:
    export, options = Path(args.export), _options(args)
    publishing.check_export(export, "tensorflow", options)
    if (export / WARMUP_FILE).exists() and not args.force:
        raise unusable(f"{export / WARMUP_FILE} exists. Add --force to replace it.")
    graph = Graph.parse((export / "saved_model.pb").read_bytes(), options.tags)
    served = Served("", 0, {name: graph.signature(name) for name in graph.signatures}, options)
    records = []
    for path in map(Path, args.requests):
        data = path.read_bytes()
        if path.suffix.lower() == ".tfrecord":
            records += _logged(served, path, data)
            continue
        lines = (
            documents.decode(data).encode().splitlines()
            if path.suffix.lower() == ".jsonl"
            else [data]
        )
        for number, body in enumerate(lines, 1):
            try:
                records += [_record(served, body)] if body.strip() else []
            except ServingError as error:
                raise invalid(f"{path}, request {number}: {error}") from error
    if not 0 < len(records) <= MAX_RECORDS:
        raise invalid(f"Found {len(records)} requests. A warmup file holds 1 to {MAX_RECORDS}.")
    write_atomically(str(export / WARMUP_FILE), b"".join(records))
    shutil.copymode(export / "saved_model.pb", export / WARMUP_FILE)  # The server must read it.
    print(f"Wrote {len(records)} requests to {export / WARMUP_FILE}")


def _logged(served: Served, path: Path, data: bytes) -> list[bytes]:
    """The requests of a request log, without their replies."""
    try:
        requests = filter(None, map(prediction_log.read, tfrecord.decode(data)))
        return [_encode(CODECS[codec](served), body) for codec, body in requests]
    except ServingError as error:
        raise invalid(f"{path}: {error}") from error


def _record(served: Served, body: bytes) -> bytes:
    if "examples" not in json_document.parse(body):
        return _encode(codecs.RestPredict(served), body)
    try:
        return _encode(codecs.RestRegress(served), body)
    except ServingError:
        return _encode(codecs.RestClassify(served), body)


def _encode(codec: Codec, body: bytes) -> bytes:
    request = codec.decode(body)
    for signature, inputs, _ in request.runs:
        check_shapes(codec.served.signatures[signature].inputs, inputs)
    return tfrecord.encode(prediction_log.write(codec, request, None).SerializeToString())
