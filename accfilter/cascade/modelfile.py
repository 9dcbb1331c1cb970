"""Saving and loading a `Model`. A loaded model is checked whole, so that it cannot fail in use."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from accfilter.cascade import canaries, container, parts
from accfilter.cascade.linear import Linear
from accfilter.cascade.model import Model
from accfilter.cascade.parts import finite, shaped
from accfilter.cascade.table import STEPS, BudgetTable, Policy
from accfilter.errors import ModelError
from accfilter.features import FEATURE_VERSION, STAGES
from accfilter.features.views import VIEWS
from accfilter.files import write_atomically
from accfilter.networks import NetworkSet
from accfilter.shipped import shipped

STARTER = "starter"
_STAGE_COUNT = len(STAGES)


def locate(name: str | Path) -> Path:
    """Return the path of a model; the name `starter` means the one that comes with accfilter."""
    return shipped("models/starter.model") if str(name) == STARTER else Path(name)


def load(name: str | Path) -> Model:
    path = locate(name)
    return from_bytes(container.read(path), str(path))


def save(model: Model, path: Path) -> Model:
    """Write the model and return it as read back, with its identity."""
    data = to_bytes(model)
    saved = from_bytes(data, str(path))
    write_atomically(path, data)
    return saved


def to_bytes(model: Model) -> bytes:
    facts: dict[str, Any] = {
        "feature_version": FEATURE_VERSION,
        "blend": model.blend,
        "costs": model.costs,
        "tag_threshold": model.tag_threshold,
        "default_delta": model.table.default_delta,
        "trusted": model.trusted.networks,
        "list_hosts": sorted(model.list_hosts),
        "is_starter": model.is_starter,
        "evidence": model.evidence,
        "report": model.report,
        "canaries": [(text, canaries.margins(model, text)) for text in canaries.MESSAGES],
    }
    policies = model.table.policies
    arrays = {
        **_classifier_arrays("spam", model.classifiers),
        "floors": np.array(model.floors),
        "ham_senders": np.array(sorted(model.ham_senders), np.uint64),
        "deltas": np.array(model.table.deltas),
        "rows": model.table.rows,
        "thresholds": np.array([policy[:2] for policy in policies]),
        "expectations": np.array([policy[2:] for policy in policies]),
    }
    facts["levels"] = parts.packed_levels(model.levels, arrays)
    facts["overlay"] = model.overlay and parts.packed_overlay(model.overlay, arrays)
    return container.pack(facts, arrays)


def from_bytes(data: bytes, name: str) -> Model:
    return from_contents(container.unpack(data, name), name)


def from_contents(contents: container.Contents, name: str) -> Model:
    facts, arrays, checksum = contents
    if "user" in facts:
        raise ModelError(
            f"{name} is a personal model, which works only beside a site's model; put it in the "
            "folder that learning.personal_models names"
        )
    with container.checking(name, facts, FEATURE_VERSION):
        model = Model(
            classifiers=_classifiers("spam", arrays),
            blend=[finite(facts["blend"][k], k + 1) for k in range(_STAGE_COUNT)],
            costs=finite(facts["costs"], _STAGE_COUNT),
            floors=shaped(arrays["floors"], len(VIEWS), _STAGE_COUNT).tolist(),
            tag_threshold=finite([facts["tag_threshold"]], 1)[0],
            table=_table(arrays, facts["default_delta"]),
            trusted=NetworkSet(facts["trusted"]),
            list_hosts=frozenset(facts["list_hosts"]),
            ham_senders=frozenset(arrays["ham_senders"].tolist()),
            levels=parts.unpacked_levels(facts["levels"], arrays),
            overlay=parts.unpacked_overlay(facts["overlay"], arrays) if facts["overlay"] else None,
            evidence=parts.unpacked_evidence(facts["evidence"]),
            report={**facts["report"], "trained_at": finite([facts["report"]["trained_at"]], 1)[0]},
            is_starter=bool(facts["is_starter"]),
            identity=checksum[:12],
        )
        return dataclasses.replace(model, fault=canaries.fault(model, facts["canaries"]))


def _classifier_arrays(prefix: str, classifiers: Sequence[Linear]) -> dict[str, NDArray[Any]]:
    return {
        f"{prefix}.biases": np.array([classifier.bias for classifier in classifiers]),
        **{f"{prefix}.{c.stage.name}": c.weights.astype(np.float16) for c in classifiers},
    }


def _classifiers(prefix: str, arrays: dict[str, NDArray[Any]]) -> list[Linear]:
    classifiers = []
    for stage, bias in zip(STAGES, finite(arrays[f"{prefix}.biases"], _STAGE_COUNT), strict=True):
        weights = arrays[f"{prefix}.{stage.name}"]
        if weights.shape != (1 << stage.bits,) or not np.isfinite(weights).all():
            raise ValueError(f"the {stage.name} weights are not {1 << stage.bits} finite numbers")
        classifiers.append(Linear(stage, weights, bias))
    return classifiers


def _table(arrays: dict[str, NDArray[Any]], default_delta: float) -> BudgetTable:
    deltas, count = tuple(arrays["deltas"].tolist()), len(arrays["thresholds"])
    thresholds = shaped(arrays["thresholds"], count, 2, _STAGE_COUNT)
    rows = shaped(arrays["rows"], len(deltas), STEPS + 1).astype(np.uint16)
    is_rising = sorted(set(deltas)) == list(deltas) and deltas[-1] == np.inf
    if rows.max() >= count or default_delta not in deltas or not is_rising:
        raise ValueError("the budget table names a row that it lacks")
    policies = [
        Policy(tuple(low), tuple(high), *expected)
        for (low, high), expected in zip(
            thresholds.tolist(), shaped(arrays["expectations"], count, 2).tolist(), strict=True
        )
    ]
    return BudgetTable(policies, deltas, rows, default_delta)
