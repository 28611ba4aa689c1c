"""The body of an admin write."""

from typing import Literal

from serving.config.base import Section
from serving.config.models import Name, Traffic, Version


class Decision(Section):
    action: Literal["label", "split", "promote", "rollback"]
    label: Name | None = None
    version: Version | None = None
    shares: Traffic = {}
    reason: str = ""
