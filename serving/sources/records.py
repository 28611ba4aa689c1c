"""Keeps each model's Record as a JSON file under --state_dir."""

import fcntl
import hashlib
import re
import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import msgspec

from serving.core.record import FORMAT, Edit, Record, edited
from serving.errors import ServingError, describe, redact, unusable
from serving.locks import locked
from serving.storage import connected, create_once, local_path, read_small_file, write_atomically

# On an object store, a lock that one writer has held this long was left by one that died.
ABANDONED_LOCK_SECONDS = 20.0


class _Head(msgspec.Struct):
    format: int


def record_url(state_dir: str, name: str, base_path: str) -> str:
    key = hashlib.sha256(f"{name}\n{redact(base_path).rstrip('/')}".encode()).hexdigest()[:16]
    return f"{state_dir.rstrip('/')}/{re.sub(r'[^A-Za-z0-9_-]', '_', name)[:60]}-{key}.json"


def read_record(url: str) -> Record:
    try:
        return decode(read_small_file(url), url)
    except (FileNotFoundError, NotADirectoryError):
        return Record()
    except ServingError:
        raise
    except Exception as error:  # Each store has its own.
        raise unusable(f"Cannot read the state file {redact(url)}: {describe(error)}") from error


def decode(data: bytes, url: str) -> Record:
    try:
        # Format 2 only adds fields, whose defaults are what format 1 meant.
        if (found := msgspec.json.decode(data, type=_Head).format) in (1, FORMAT):
            return msgspec.structs.replace(msgspec.json.decode(data, type=Record), format=FORMAT)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise unusable(
            f"The state file {redact(url)} is damaged ({error}). Restore it, or delete it to "
            "forget this model's rollbacks and rejections."
        ) from error
    raise unusable(f"The state file {redact(url)} has format {found}: upgrade tenserve.")


def encode(record: Record) -> bytes:
    return msgspec.json.format(msgspec.json.encode(record)) + b"\n"


def next_revision(stored: Record, known: Record, edits: Sequence[Edit]) -> Record:
    """`known` is the last revision that this server saw. It stands in for a file that is gone."""
    record = edited(stored if stored.revision > known.revision else known, edits)
    record.revision += 1
    return record


def update_record(url: str, known: Record, edits: Sequence[Edit]) -> Record:
    """Apply edits to the newest revision, which another server may have written, and store it."""
    with _exclusive(url):
        record = next_revision(read_record(url), known, edits)
        write_atomically(url, encode(record))
    return record


@contextmanager
def _exclusive(url: str) -> Iterator[None]:
    if path := local_path(url):
        path.parent.mkdir(parents=True, exist_ok=True)
        with locked(path.with_name(".lock"), fcntl.LOCK_EX):
            yield
        return
    with connected(f"{url}.lock") as (store, lock):
        _take_lock(store, lock)
    try:
        yield
    finally:
        with suppress(Exception):  # The next writer breaks it in time.
            store.rm_file(lock)


def _take_lock(store: Any, lock: str) -> None:
    holder, since = b"", 0.0
    while not create_once(store, lock, uuid.uuid4().bytes):
        with suppress(FileNotFoundError):
            if (found := store.cat_file(lock)) != holder:
                holder, since = found, time.monotonic()
            elif time.monotonic() - since > ABANDONED_LOCK_SECONDS:
                store.rm_file(lock)
        time.sleep(0.1)
