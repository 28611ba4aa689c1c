"""The config of a model that is found under --model_root."""

from collections.abc import Mapping
from typing import Any

from serving.config import documents
from serving.config.models import ModelConfig
from serving.config.server import ServerConfig
from serving.errors import ServingError, invalid, unusable

SETTINGS_FILE = "tenserve.yaml"
# With these, whoever may write one folder could run code, or write elsewhere, as the server.
_POWERFUL = "op_libraries", "logging_config"


def read_section(document: Any) -> dict[str, Any]:
    """Settings for any model: all keys but `name` and `base_path`."""
    if not isinstance(document, dict | None):
        raise invalid("It must be a mapping of a model's settings.")
    section = ModelConfig.spell(document or {})
    if given := {"name", "base_path"} & section.keys():
        raise invalid(f"{min(given)} comes from the model's folder.")
    return section


def model_config(
    server: ServerConfig, name: str, defaults: Mapping[str, Any], own: bytes, platform: str | None
) -> ModelConfig:
    """`own` is its settings file, and `platform` what its files suggest."""
    try:
        section = read_section(documents.from_yaml(documents.decode(own)))
        place = {"name": name, "base_path": f"{server.model_root.rstrip('/')}/{name}"}
        told = {"model_platform": platform} if platform else {}
        config = ModelConfig.read({**defaults, **told, **section, **place})
    except ServingError as error:
        raise invalid(f"{SETTINGS_FILE}: {error}") from error
    powers = [key for key in _POWERFUL if key in section] + ["model.py"] * (
        config.model_platform == "python"
    )
    if powers and not server.allow_python_models:
        raise unusable(f"Under --model_root, {powers[0]} needs --allow_python_models.")
    if config.rollout and not server.state_dir:
        raise unusable("rollout needs --state_dir, so that its verdicts last.")
    return config
