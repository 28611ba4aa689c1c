"""What every config section shares: strict keys, and errors that name the field."""

import difflib
from collections.abc import Iterable
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from serving.errors import ServingError, invalid, redact


def suggest(word: str, choices: Iterable[str]) -> str:
    close = difflib.get_close_matches(word.lower(), list(choices), n=1)
    return f" Did you mean {close[0]}?" if close else ""


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, protected_namespaces=()
    )

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        try:
            return cls.spell(data)
        except ServingError as error:
            raise ValueError(error.message) from None

    @classmethod
    def spell(cls, data: dict[Any, Any]) -> dict[str, Any]:
        """With each key as its field is named."""
        # Protobuf's JSON spells base_path as basePath.
        names = {name.replace("_", ""): name for name in cls.model_fields}
        spelled = {}
        for key, value in data.items():
            name = names.get(str(key).strip().lower().replace("_", ""))
            if name is None:
                raise invalid(
                    f"Unknown key {str(key)[:80]!r}.{suggest(str(key), cls.model_fields)}"
                )
            if name in spelled:
                raise invalid(f"{name} is given twice.")
            spelled[name] = value
        return spelled

    @classmethod
    def read(cls, data: Any, where: str = "") -> Self:
        try:
            return cls.model_validate(data)
        except ValidationError as error:
            problems = []
            for each in error.errors()[:5]:
                steps = (
                    f"[{step}]" if isinstance(step, int) else f".{step}" for step in each["loc"]
                )
                place = "".join(steps).lstrip(".")
                text = each["msg"].removeprefix("Value error, ")
                problems.append(f"{place}: {text}" if place else text)
            raise invalid(redact(where + "; ".join(problems))) from None
