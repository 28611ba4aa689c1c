"""Finds a base path's versions, and checks whether each is whole."""

import re
from collections.abc import Collection, Iterable
from dataclasses import replace
from functools import partial

from serving.errors import ServingError, describe, redact, unusable
from serving.lifecycle.state import Found, Listing
from serving.loaders.base import LoadOptions, find_loader
from serving.loaders.saved_model import KERAS_CURE, KERAS_SUFFIXES
from serving.sources.base import fingerprint, open_source
from serving.sources.storage import reconnect

# `tenserve publish` keeps this in a version until its upload is whole.
UPLOADING = ".tenserve-uploading"


def version_folders(children: Iterable[str]) -> dict[int, str]:
    """Of `007` and `7`, the last in text order wins."""
    numbers = (name for name in sorted(children) if re.fullmatch(r"[+-]?0*[0-9]{1,19}", name))
    return {int(name): name for name in numbers if -(2**63) <= int(name) < 2**63}


def explain_missing(base_path: str) -> str:
    return f"Found no folder {base_path}. Check the path, or export a model to {base_path}/1/."


def explain_mistake(base_path: str, children: Collection[str]) -> str | None:
    """A base path that holds a model, but not as numbered versions."""
    if version_folders(children):
        return None
    if {"saved_model.pb", "saved_model.pbtxt"} & set(children):
        return (
            f"{base_path} is a SavedModel, not a folder of versions. Move its contents into "
            f"{base_path}/1/, or name its parent if it is a numbered version already."
        )
    for name in (base_path, *children):
        if name.endswith(KERAS_SUFFIXES):
            return f"{name} is a Keras file, not a folder of versions. {KERAS_CURE}"
    return None


class Scanner:
    def __init__(self, base_path: str, platform: str, options: LoadOptions) -> None:
        self._base_path, self._platform, self._options = base_path, platform, options
        self._shown = redact(base_path)
        self.last = Listing()

    def scan(
        self, now: float, inspect: Collection[int], *, relist: bool = True, recheck: bool = True
    ) -> Listing:
        """A failure keeps the last versions: a failed listing is not an empty one.

        Without `recheck`, versions that were whole and at rest are not listed again.
        """
        try:
            folders = self._folders() if relist or not self.last.folders else self.last.folders
            found = {
                version: self._inspect(folders[version], self.last.found.get(version), recheck)
                for version in inspect
                if version in folders
            }
            self.last = Listing(folders, found, "", now, now if recheck else self.last.checked_at)
        except ServingError as error:
            self.last = replace(self.last, problem=error.message)
        except Exception as error:  # Each store has its own.
            reconnect(self._base_path)
            self.last = replace(self.last, problem=f"Cannot list {self._shown}: {describe(error)}")
        return self.last

    def _folders(self) -> dict[int, str]:
        problem = f"{self._shown} has no versions. Export a model to {self._shown}/1/."
        try:
            children = open_source(self._base_path).children()
        except (FileNotFoundError, NotADirectoryError):
            children = []
            problem = explain_missing(self._shown)
        if folders := version_folders(children):
            return folders
        raise unusable(explain_mistake(self._shown, children) or problem)

    def _inspect(self, folder: str, before: Found | None, recheck: bool) -> Found:
        if before and before.folder != folder:
            before = None
        if before and not (recheck or before.problem or before.changing):
            return before
        source = open_source(self._base_path)
        try:
            files = source.files(folder)
        except (OSError, ServingError) as error:
            if before and not before.problem and not isinstance(error, FileNotFoundError):
                return before  # A failed listing says nothing of the files.
            # One unreadable version must not hide the others.
            return Found(folder, "", problem=f"Cannot list it: {describe(error)}")
        mark = fingerprint(files)
        if before and before.fingerprint == mark:
            return replace(before, changing=False)
        sizes = {name: file.size for name, file in files.items()}
        found = Found(folder, mark, sum(sizes.values()), bool(before and not before.problem))
        if UPLOADING in files:
            return replace(found, problem="Its upload has not finished.")
        try:
            read = partial(source.read, folder)
            return replace(
                found, traits=find_loader(self._platform).inspect(sizes, read, self._options)
            )
        except ServingError as error:
            return replace(found, problem=error.message)
        except Exception as error:
            # Without a fingerprint, it is read again at the next poll.
            return Found(folder, "", problem=f"Cannot read it: {describe(error)}")
