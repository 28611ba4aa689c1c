"""A delta version's files include those of its bases, which lie in other folders."""

from contextlib import suppress

from serving.errors import ServingError
from serving.loaders.table.files import BASES_FILE, BASES_FOLDER, DELTA_FILE, read_bases
from serving.sources.base import File, Source


def all_files(source: Source, folder: str) -> dict[str, File]:
    """A base that is missing is left out, for the loader to name."""
    files = source.files(folder)
    with suppress(ServingError):
        is_delta = DELTA_FILE in files and BASES_FILE in files
        for path in read_bases(source.read(folder, BASES_FILE)) if is_delta else ():
            base, _, name = path.partition("/")
            with suppress(FileNotFoundError, KeyError):
                files[f"{BASES_FOLDER}/{path}"] = source.files(base)[name]._replace(folder=base)
    return files


def locate(folder: str, name: str, file: File) -> tuple[str, str]:
    """The folder and the name by which a source knows one of `all_files`."""
    return (file.folder, name.rpartition("/")[2]) if file.folder else (folder, name)
