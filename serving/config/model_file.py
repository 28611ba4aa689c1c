"""The list of models, from a config file or a reload RPC."""

from collections.abc import Sequence
from typing import Any

import yaml

from serving.config import documents
from serving.config.models import ModelConfig, ModelList
from serving.errors import ServingError, invalid, redact
from serving.protocol import protos

_ENTRY = protos.POOL.FindMessageTypeByName("tensorflow.serving.ModelConfig")
_SUFFIXES = "yaml", "yml", "json"
_PROTO_STARTS, _OWN_STARTS = (
    ("model_config_list", "custom_model_config"),
    ("models:", "defaults:", "---", "{"),
)
OWN_SETTINGS = set(ModelConfig.model_fields) - set(_ENTRY.fields_by_name)


def parse(data: bytes, file_name: str) -> tuple[ModelConfig, ...]:
    return parse_whole(data, file_name).models


def parse_whole(data: bytes, file_name: str) -> ModelList:
    try:
        text = documents.decode(data)
        if not text.strip():
            raise invalid("It is empty.")
        # TensorFlow Serving reads a text proto whatever the file is called, so the text decides.
        suffix, start = file_name.partition("?")[0].rpartition(".")[2].lower(), _start(text)
        if start.startswith(_PROTO_STARTS) or not (
            suffix in _SUFFIXES or start.startswith(_OWN_STARTS)
        ):
            listed = from_proto(documents.parse_text_proto(text, protos.ModelServerConfig()))
            return ModelList(models=listed)
        document = documents.from_json(text) if suffix == "json" else documents.from_yaml(text)
        if not isinstance(document, dict):
            raise invalid("It needs a `models:` list.")
        return ModelList.read(document)
    except ServingError as error:
        raise invalid(redact(f"{file_name}: {error}")) from None


def _start(text: str) -> str:
    lines = map(str.strip, text.splitlines())
    return next((line for line in lines if line and not line.startswith("#")), "")


def from_proto(config: Any) -> tuple[ModelConfig, ...]:
    if not config.HasField("model_config_list"):
        raise invalid("It needs a model_config_list.")
    entries = [documents.as_dict(entry) for entry in config.model_config_list.config]
    for entry in entries:
        old = entry.pop("model_type", None)
        if old and (old != "TENSORFLOW" or "model_platform" in entry):
            raise invalid(f"{entry.get('name')}: give model_platform or model_type: TENSORFLOW.")
    return ModelList.read({"models": entries}).models


def to_yaml(models: Sequence[ModelConfig]) -> str:
    entries = [model.model_dump(mode="json", exclude_unset=True) for model in models]
    return yaml.safe_dump({"models": entries}, sort_keys=False, allow_unicode=True)


def only_adds(old: Sequence[ModelConfig], new: Sequence[ModelConfig]) -> bool:
    """Whether a file that was cut short could do no harm by this change."""
    by_name = {model.name: model for model in new}
    return all(by_name.get(model.name) == model for model in old)


def keep_own_settings(
    old: Sequence[ModelConfig], new: Sequence[ModelConfig]
) -> tuple[ModelConfig, ...]:
    """The reload RPC has no fields for tenserve's own settings, so they stay as they were."""
    own = {m.name: {key: getattr(m, key) for key in m.model_fields_set & OWN_SETTINGS} for m in old}
    entries = [{k: getattr(m, k) for k in m.model_fields_set} | own.get(m.name, {}) for m in new]
    return ModelList.read({"models": entries}).models
