"""How a model's optional parts are laid out in its file, and the checks on every number read."""

import math
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from accfilter.cascade.hierarchy import ROOT, SLOTS, Level
from accfilter.cascade.model import EvidenceStep
from accfilter.cascade.overlay import Overlay
from accfilter.features import STAGES

Arrays = dict[str, NDArray[Any]]

CATEGORY_NAME = re.compile(r"[A-Za-z0-9][\w.-]{0,39}", re.ASCII)


def shaped(array: NDArray[Any], *shape: int) -> NDArray[np.float64]:
    if array.shape != shape or np.isnan(array).any():
        raise ValueError(f"expected numbers in the shape {shape}, found {array.shape}")
    return array.astype(float)


def finite(values: Any, count: int) -> list[float]:
    numbers = [float(value) for value in values]
    if len(numbers) != count or not all(map(math.isfinite, numbers)):
        raise ValueError(f"expected {count} finite numbers")
    return numbers


def packed_levels(levels: Mapping[str, Level], arrays: Arrays) -> dict[str, Any]:
    for number, level in enumerate(levels.values()):
        arrays[f"level{number}.weights"] = level.weights
        arrays[f"level{number}.blend"] = level.blend
        arrays[f"level{number}.biases"] = level.biases
    return {path: {"names": own.names, "gammas": own.gammas} for path, own in levels.items()}


def unpacked_levels(facts: Mapping[str, Any], arrays: Arrays) -> dict[str, Level]:
    levels, stages = {}, len(STAGES)
    if facts and ROOT not in facts:
        raise ValueError("the categories have no top level")
    for number, (path, own) in enumerate(facts.items()):
        names = list(own["names"])
        if not all(CATEGORY_NAME.fullmatch(name) for name in names if name) or not names:
            raise ValueError("a category's name is not fit for a header")
        levels[path] = Level(
            names,
            shaped(arrays[f"level{number}.weights"], stages, SLOTS, len(names)).astype(np.float16),
            shaped(arrays[f"level{number}.blend"], stages, stages),
            shaped(arrays[f"level{number}.biases"], stages, len(names)),
            finite(own["gammas"], stages),
        )
    return levels


def packed_overlay(overlay: Overlay, arrays: Arrays) -> list[float]:
    arrays["overlay.slots"], arrays["overlay.weights"] = overlay.slots, overlay.weights
    return [overlay.bias, overlay.model_share, overlay.tag_threshold]


def unpacked_overlay(facts: Any, arrays: Arrays) -> Overlay:
    slots = arrays["overlay.slots"].astype(np.uint32).ravel()
    weights = shaped(arrays["overlay.weights"], max(len(slots), 1)).astype(np.float32)
    return Overlay(slots, weights, *finite(facts, 3))


def unpacked_evidence(facts: Any) -> tuple[EvidenceStep, EvidenceStep]:
    envelope, content = (
        EvidenceStep(
            dict(zip(weights, finite(weights.values(), len(weights)), strict=True)), float(floor)
        )
        for weights, floor in facts
    )
    return envelope, content
