"""Opens any fsspec URL, with the settings that a poller needs."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import fsspec

from serving.errors import ServingError, invalid, unusable

# Or gcsfs asks for each bucket's kind over gRPC, which a proxy or an emulator may not pass.
os.environ.setdefault("GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT", "false")
MAX_SMALL_FILE = 16 << 20
_EXTRAS = {
    **dict.fromkeys(("s3", "s3a"), ("s3", "s3fs")),
    **dict.fromkeys(("gs", "gcs"), ("gcs", "gcsfs")),
    **dict.fromkeys(("az", "abfs", "abfss"), ("azure", "adlfs")),
}


def scheme(url: str) -> str:
    return url.partition("://")[0].lower() if "://" in url else "file"


def local_path(url: str) -> Path | None:
    return Path(url.partition("://")[2] or url) if scheme(url) == "file" else None


def _s3_options() -> dict[str, Any]:
    limits = {"connect_timeout": 5, "read_timeout": 20, "retries": {"max_attempts": 1}}
    given = fsspec.config.conf.get("s3", {}).get("config_kwargs", {})  # Ours would replace it.
    options: dict[str, Any] = {"config_kwargs": limits | given}
    old = os.environ.get("S3_ENDPOINT")
    if old and not os.environ.get("AWS_ENDPOINT_URL"):
        secure = os.environ.get("S3_USE_HTTPS") != "0"
        options["endpoint_url"] = old if "://" in old else f"http{'s' * secure}://{old}"
    return options


def check_installed(url: str) -> None:
    extra, package = _EXTRAS.get(scheme(url), ("", ""))
    if package and not find_spec(package):
        raise unusable(f"{scheme(url)}:// needs {package}: pip install 'tenserve[{extra}]'")


def open_store(url: str) -> tuple[Any, str]:
    check_installed(url)
    options = _s3_options() if scheme(url) in ("s3", "s3a") else {}
    # By default fsspec keeps listings for ever, and would never show a new version.
    store, path = fsspec.url_to_fs(url, use_listings_cache=False, **options)
    store.invalidate_cache()  # Not every back end obeys the setting.
    return store, path.rstrip("/")


@contextmanager
def connected(url: str) -> Iterator[tuple[Any, str]]:
    """As `open_store`. After a failure, the next use looks for credentials afresh.

    fsspec keeps a file system with the credentials that it first found, or with none.
    """
    store, path = open_store(url)
    try:
        yield store, path
    except Exception as error:
        if not isinstance(error, FileNotFoundError | ServingError):
            type(store).clear_instance_cache()
        raise


def read_small_file(url: str) -> bytes:
    with connected(url) as (store, path), store.open(path, "rb") as file:
        data: bytes = file.read(MAX_SMALL_FILE + 1)
    if len(data) > MAX_SMALL_FILE:
        raise invalid(f"It is larger than the limit of {MAX_SMALL_FILE >> 20} MiB.")
    return data


def write_atomically(url: str, data: bytes) -> None:
    """A reader sees the old file or the new one. An object store gives that by itself."""
    path = local_path(url)
    if path is None:
        with connected(url) as (store, name):
            store.pipe_file(name, data)
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    descriptor, draft = tempfile.mkstemp(dir=path.parent, prefix=".")
    try:
        with open(descriptor, "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(descriptor)
        os.replace(draft, path)
    finally:
        Path(draft).unlink(missing_ok=True)
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)


def create_once(store: Any, path: str, data: bytes) -> bool:
    """False if another writer has created it."""
    try:
        store.pipe_file(path, data, mode="create")
    except OSError as error:
        # S3 tells the loser of a close race with a 409, which s3fs does not translate.
        reply = getattr(error.__cause__, "response", None)
        status = isinstance(reply, dict) and reply["ResponseMetadata"]["HTTPStatusCode"]
        if isinstance(error, FileExistsError) or status in (409, 412):
            return False
        raise
    return True


def private_folder(path: Path) -> Path:
    """Create `path` for this user alone, and refuse one that somebody else prepared."""
    path.mkdir(mode=0o700, parents=True, exist_ok=True)
    found = path.lstat()
    if found.st_uid != os.getuid() or found.st_mode & 0o077:
        raise unusable(f"{path} must be a folder of this user's, with mode 700.")
    return path
