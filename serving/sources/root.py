"""Reads --model_root: its models, and what each one's folder says of it. All of it blocks."""

from collections.abc import Mapping
from typing import Any

from serving.config import root
from serving.config.models import ModelConfig
from serving.config.server import ServerConfig
from serving.errors import ServingError, describe, unusable
from serving.loaders.base import guess_platform, is_litter
from serving.sources.base import open_source
from serving.sources.scan import version_folders
from serving.storage import read_small_file

_VERSIONS_LOOKED_AT = 5


def model_names(url: str) -> frozenset[str]:
    source = open_source(url)
    names = getattr(source, "folders", source.children)()
    hidden = ".", "lost+found", "__"
    return frozenset(
        n for n in names if n.isprintable() and not (n.startswith(hidden) or is_litter(n))
    )


def read_config(
    server: ServerConfig, name: str, defaults: Mapping[str, Any], platform: bool = True
) -> ModelConfig:
    """Without `platform`, no version is looked into."""
    base_path = f"{server.model_root.rstrip('/')}/{name}"
    try:
        source = open_source(base_path)
        children = source.children()
        for child in children:  # Or its settings would be left out without a word.
            if (
                child.lower() in (root.SETTINGS_FILE, "tenserve.yml")
                and child != root.SETTINGS_FILE
            ):
                raise unusable(f"Rename {child} to {root.SETTINGS_FILE}.")
        own = b""
        if root.SETTINGS_FILE in children:
            own = read_small_file(f"{base_path}/{root.SETTINGS_FILE}")
            if not own:  # As in the middle of a save.
                raise unusable(f"{root.SETTINGS_FILE} is empty. Delete it to use the defaults.")
        newest = sorted(version_folders(children).items(), reverse=True)[
            : _VERSIONS_LOOKED_AT * platform
        ]
        guess = next(filter(None, (guess_platform(source.files(each)) for _, each in newest)), None)
    except ServingError:
        raise
    except Exception as error:  # Each store has its own.
        raise unusable(f"Cannot read its folder: {describe(error)}") from error
    return root.model_config(server, name, defaults, own, guess)
