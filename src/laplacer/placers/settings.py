"""Checking a dataclass of settings against its annotations."""

from dataclasses import fields
from functools import cache
from typing import Annotated, Any, get_type_hints

from pydantic import BaseModel, ConfigDict, Field, create_model

from laplacer.problem.files import located, validate

Count = Annotated[int, Field(ge=1, lt=2**63)]
Share = Annotated[float, Field(ge=0, le=1)]


@cache
def _model_of(kind: Any) -> type[BaseModel]:
    hints = get_type_hints(kind, include_extras=True)
    columns: dict[str, Any] = {field.name: (hints[field.name], ...) for field in fields(kind)}
    return create_model(kind.__name__, __config__=ConfigDict(arbitrary_types_allowed=True), **columns)


def check_settings(settings: Any, label: str) -> None:
    """Refuse a bad value, and store each good one as its declared type."""
    kind: Any = type(settings)
    with located(label):
        checked = validate(_model_of(kind), vars(settings))
    vars(settings).update(checked)
