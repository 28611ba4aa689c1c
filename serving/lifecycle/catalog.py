"""The models that are known without being loaded."""

import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import msgspec

from serving.config.models import ModelConfig


@dataclass(frozen=True)
class Catalog:
    configured: Mapping[str, ModelConfig] = field(default_factory=dict)  # Those on demand.
    in_root: frozenset[str] = frozenset()
    root_is_read: bool = False
    defaults: dict[str, Any] | None = None  # For the root's models, as last read.

    @cached_property
    def names(self) -> frozenset[str]:
        return self.in_root.union(self.configured)

    @cached_property
    def packed(self) -> bytes:
        """For the snapshot, which is taken far more often than this changes."""
        configs = [each.model_dump_json(exclude_unset=True) for each in self.configured.values()]
        fields = configs, self.in_root, self.root_is_read, self.defaults
        return zlib.compress(msgspec.msgpack.encode(fields))

    @classmethod
    def unpack(cls, packed: bytes) -> "Catalog":
        configs, in_root, *others = msgspec.msgpack.decode(zlib.decompress(packed))
        parsed = map(ModelConfig.model_validate_json, configs)
        return cls({each.name: each for each in parsed}, frozenset(in_root), *others)
