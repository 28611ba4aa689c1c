"""Keeps each model's Record as a JSON file under --state_dir."""

import hashlib
import re

import msgspec

from serving.errors import describe, redact, unusable
from serving.lifecycle.record import FORMAT, Record
from serving.sources.storage import read_small_file, write_atomically


class _Head(msgspec.Struct):
    format: int


def record_url(state_dir: str, name: str, base_path: str) -> str:
    key = hashlib.sha256(f"{name}\n{redact(base_path).rstrip('/')}".encode()).hexdigest()[:16]
    return f"{state_dir.rstrip('/')}/{re.sub(r'[^A-Za-z0-9_-]', '_', name)[:60]}-{key}.json"


def read_record(url: str) -> Record:
    try:
        data = read_small_file(url)
    except (FileNotFoundError, NotADirectoryError):
        return Record(FORMAT)
    except Exception as error:  # Each store has its own.
        raise unusable(f"Cannot read the state file {redact(url)}: {describe(error)}") from error
    try:
        if (found := msgspec.json.decode(data, type=_Head).format) == FORMAT:
            return msgspec.json.decode(data, type=Record)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise unusable(
            f"The state file {redact(url)} is damaged ({error}). Restore it, or delete it to "
            "forget this model's rollbacks and rejections."
        ) from error
    raise unusable(f"The state file {redact(url)} has format {found}: upgrade tenserve.")


def write_record(url: str, record: Record) -> None:
    write_atomically(url, msgspec.json.format(msgspec.json.encode(record)) + b"\n")
