"""Finds a base path's versions, and checks whether each is whole."""

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace
from functools import partial

from serving.core.specs import Found, Listing
from serving.errors import ServingError, describe, redact, unusable
from serving.loaders.base import LoadOptions, inspect_files
from serving.loaders.tensorflow.saved_model import KERAS_CURE, KERAS_SUFFIXES
from serving.logs import logger, traceback_of
from serving.sources import arrival, bases, contents
from serving.sources.base import File, Source, open_source

_NOT_QUIET = (
    f"Its assets may still be arriving, so it waits until nothing has changed for "
    f"{arrival.QUIET_SECONDS:g} s. A rename, or `tenserve publish`, avoids that."
)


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


@dataclass
class _Seen:
    """What a scanner remembers of one folder."""

    changed_at: float  # When it appeared, or its files last changed. 0 if that was not seen.
    all_files: str = ""  # Their stamp.
    digests: contents.Digests = field(default_factory=dict)
    found: Found | None = None
    settled: str = ""  # The last fingerprint that was known to have arrived.


class Scanner:
    def __init__(self, base_path: str, platform: str, options: LoadOptions) -> None:
        self._base_path, self._platform, self._options = base_path, platform, options
        self._shown = redact(base_path)
        self.last = Listing()
        self._seen: dict[str, _Seen] = {}
        self._logged: object = None

    def scan(
        self, now: float, inspect: Collection[int], *, relist: bool = True, recheck: bool = True
    ) -> Listing:
        """A failure keeps the last versions: a failed listing is not an empty one.

        Without `recheck`, versions that were whole and at rest are not listed again.
        """
        try:
            folders = self._folders() if relist or not self.last.folders else self.last.folders
            appeared = now if self.last.folders else 0.0
            self._seen = {n: self._seen.get(n) or _Seen(appeared) for n in folders.values()}
            found = {
                version: self._inspect(folders[version], self.last.found.get(version), recheck, now)
                for version in inspect
                if version in folders
            }
        except ServingError as error:
            return self._fail(error.message)
        except Exception as error:  # Each store has its own.
            self._log_plugin_error(error)
            return self._fail(f"Cannot list {self._shown}: {describe(error)}")
        for each in found.values():
            self._seen[each.folder].found = each
        checked_at = now if recheck else self.last.checked_at
        recovered_at = now if self.last.problem else self.last.recovered_at
        self.last = Listing(folders, found, "", now, checked_at, recovered_at)
        return self.last

    def _log_plugin_error(self, error: Exception) -> None:
        """Once, for the kinds of error that are a fault in code and not of a store."""
        is_fault = isinstance(
            error, TypeError | LookupError | AttributeError | NameError | ImportError
        )
        if is_fault and (extra := traceback_of(error)) != self._logged:
            self._logged = extra
            logger.error("Reading %s raised an exception", self._shown, extra=extra)

    def _fail(self, problem: str) -> Listing:
        self.last = self.failed(problem)
        return self.last

    def failed(self, problem: str) -> Listing:
        """The last listing, with every version ever read, since a rollback may want one of them."""
        seen = {version: self._seen.get(name) for version, name in self.last.folders.items()}
        found = {version: each.found for version, each in seen.items() if each and each.found}
        return replace(self.last, found=found, problem=problem)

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

    def _inspect(self, folder: str, before: Found | None, recheck: bool, now: float) -> Found:
        if before and before.folder != folder:
            before = None
        if before and not (recheck or before.problem or before.changing or before.unsettled):
            return before
        source = open_source(self._base_path)
        try:
            files = bases.all_files(source, folder)
        except (OSError, ServingError) as error:
            if before and not before.problem and not isinstance(error, FileNotFoundError):
                return before  # A failed listing says nothing of the files.
            # One unreadable version must not hide the others.
            return Found(folder, "", problem=f"Cannot list it: {describe(error)}")
        try:
            return self._examine(source, folder, files, before, now)
        except Exception as error:
            self._log_plugin_error(error)
            self._seen[folder].all_files = ""  # So that it is read again at the next poll.
            return Found(folder, "", problem=f"Cannot read it: {describe(error)}")

    def _examine(
        self, source: Source, folder: str, files: dict[str, File], before: Found | None, now: float
    ) -> Found:
        seen, stamp = self._seen[folder], contents.stamp(files)
        if before and before.fingerprint and seen.all_files == stamp:
            found = replace(before, changing=False)
        else:
            found, seen.all_files = self._identify(source, folder, files), stamp
            if before and before.fingerprint != found.fingerprint:
                found = replace(found, changing=not before.problem)
            if before and (before.stamp, before.fingerprint) != (found.stamp, found.fingerprint):
                seen.changed_at = now
        if found.problem or not found.traits.has_assets or seen.settled == found.fingerprint:
            return found
        used = contents.used_files(files, found.traits)
        if name := arrival.open_for_writing(source, folder, used):
            seen.changed_at = now
            return replace(found, changing=True, unsettled=f"{name} is open for writing.")
        if not before:  # The files' own times tell how long they have been there.
            written = [file.changed_at or now for file in used.values()]
            seen.changed_at = min(max(seen.changed_at, *written), now)
        if now - seen.changed_at >= arrival.QUIET_SECONDS or arrival.came_whole(
            source, folder, files, used
        ):
            seen.settled = found.fingerprint
            return replace(found, unsettled="")
        return replace(found, unsettled=_NOT_QUIET)

    def _identify(self, source: Source, folder: str, files: dict[str, File]) -> Found:
        found = Found(folder, contents.stamp(files))
        if arrival.UPLOADING in files:
            return replace(found, problem="Its upload has not finished.")
        sizes = {name: file.size for name, file in files.items()}
        try:
            read = partial(source.read, folder)
            traits = inspect_files(self._platform, sizes, read, self._options)
        except ServingError as error:
            return replace(found, problem=error.message)
        used = contents.used_files(files, traits)
        return Found(
            folder=folder,
            fingerprint=contents.fingerprint(
                source, folder, files, traits, self._seen[folder].digests
            ),
            size=sum(file.size for file in used.values()),
            traits=traits,
            stamp=contents.stamp(used),
            format_1_fingerprint=contents.format_1_fingerprint(files),
        )
