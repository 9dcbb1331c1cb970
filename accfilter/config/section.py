"""The base of every group of settings."""

from typing import Any

from pydantic import BaseModel, ConfigDict, Field


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)


def setting(default: Any, description: str) -> Any:
    return Field(default, description=description)


def section(kind: type[Section]) -> Any:
    return Field(default_factory=kind)
