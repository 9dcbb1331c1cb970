"""Grid search for γ (Pujara, Daumé and Getoor, CEAS 2011), for any number of stages.

At each stage a policy has two thresholds. A margin under `low` stops on the low side (ham), one at
or above `high` stops on the high side (spam), and the rest go on. The paper's symmetric γ is
(-γ, γ). Every policy in the grid is evaluated at once, by counting messages into cells between the
candidate thresholds and contracting that histogram one stage at a time.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.floating]


@dataclass(frozen=True)
class Outcomes:
    """Out-of-fold results, each array with a row a message and a column a stage."""

    margins: Floats
    loss_if_low: Floats
    loss_if_high: Floats
    weights: Floats
    """One a message."""


@dataclass(frozen=True)
class Grid:
    """Every combination of the stages' options, flattened, with what it would achieve."""

    options: Sequence[Floats]
    error: Floats
    mean_cost: Floats
    cost_deviation: Floats
    worst_cost: Floats

    def thresholds(self, policy: int) -> Floats:
        """Return a policy's (low, high) for each stage."""
        choices = np.unravel_index(policy, [len(options) for options in self.options])
        return np.array([options[c] for options, c in zip(self.options, choices, strict=True)])

    def best_for_sensitivity(self, sensitivity: float) -> int:
        """Return the policy with the least error + λ · cost, the cheapest among equals."""
        objective = np.round(self.error + sensitivity * self.mean_cost, 12)
        return int(np.lexsort((self.mean_cost, objective))[0])

    def guarded_cost(self, delta: float) -> Floats:
        """Return mean cost + Δ · deviation, or for an infinite Δ the most that any message costs."""
        if np.isinf(delta):
            return self.worst_cost
        return np.minimum(self.mean_cost + delta * self.cost_deviation, self.worst_cost)

    def best_for_budgets(self, budgets: Floats, delta: float) -> NDArray[np.intp]:
        """Return for each budget the policy with the least error among those that it affords."""
        guarded = np.round(self.guarded_cost(delta), 9)
        order = np.lexsort((self.worst_cost, guarded))
        error = np.round(self.error[order], 12)
        improves = np.append(True, error[1:] < np.minimum.accumulate(error)[:-1])
        frontier = order[improves]
        affordable = np.searchsorted(guarded[frontier], budgets + 1e-9, side="right") - 1
        return np.asarray(frontier[np.maximum(affordable, 0)])


def search(outcomes: Outcomes, options: Sequence[Floats], costs: Sequence[float]) -> Grid:
    """Evaluate the grid. `options[k]` has a (low, high) a row; at the last stage, low = high."""
    weights = outcomes.weights / outcomes.weights.sum()
    shape = tuple(len(stage_options) for stage_options in options)
    error, mean, mean_square, worst = (np.zeros(shape) for _ in range(4))
    cell = np.zeros(len(weights), np.intp)
    bin_counts: list[int] = []
    goes_on: list[Floats] = []
    can_reach = np.ones(shape, bool)
    for stage, stage_options in enumerate(options):
        edges = np.unique(np.append(stage_options[np.isfinite(stage_options)], -np.inf))
        bins = np.searchsorted(edges, outcomes.margins[:, stage], side="right") - 1
        cell = cell * len(edges) + bins
        bin_counts.append(len(edges))
        stops_low = edges < stage_options[:, :1]
        stops_high = edges >= stage_options[:, 1:]
        spread = shape[: stage + 1] + (1,) * (len(shape) - stage - 1)
        for stops, loss in ((stops_low, outcomes.loss_if_low), (stops_high, outcomes.loss_if_high)):
            lost = _totals(cell, weights * loss[:, stage], bin_counts, [*goes_on, stops * 1.0])
            error += lost.reshape(spread)
        ends = (stops_low | stops_high) * 1.0
        share = _totals(cell, weights, bin_counts, [*goes_on, ends]).reshape(spread)
        mean += share * costs[stage]
        mean_square += share * costs[stage] ** 2
        worst[can_reach] = costs[stage]
        leaves_gap = stage_options[:, 0] < stage_options[:, 1]
        can_reach &= leaves_gap.reshape((1,) * stage + spread[stage:])
        goes_on.append(1.0 - ends)
    deviation = np.sqrt(np.maximum(mean_square - mean**2, 0))
    return Grid(options, error.ravel(), mean.ravel(), deviation.ravel(), worst.ravel())


def exits(margins: Floats, thresholds: Floats) -> tuple[NDArray[np.intp], NDArray[np.bool_]]:
    """Return the stage at which a policy stops each message, and whether on the high side."""
    is_high = margins >= thresholds[:, 1]
    stage = np.argmax(is_high | (margins < thresholds[:, 0]), axis=1)
    return stage, is_high[np.arange(len(stage)), stage]


def _totals(
    cell: NDArray[np.intp], amounts: Floats, bin_counts: list[int], selections: list[Floats]
) -> Floats:
    """Sum `amounts` over the messages that each combination of options selects."""
    totals = np.bincount(cell, amounts, int(np.prod(bin_counts))).reshape(bin_counts) * 1.0
    for selection in selections:
        totals = np.tensordot(totals, selection, axes=(0, 1))
    return totals
