"""DNS evidence, looked up in two steps: after the envelope, and after the content.

A step is taken only if the cascade has not decided. It never takes a refusal back, and it refuses
only by weights fitted to the site's mail. So neither a skipped step, nor failing DNS, nor a prior,
nor a list's weak code can add a refusal.
"""

import math
from collections import deque
from collections.abc import Iterable

from accfilter.checks.findings import Points
from accfilter.config.dns import DEFAULT_PRIORS, Dns
from accfilter.evidence.signals import (
    CONTENT_STEP,
    ENVELOPE_STEP,
    LISTED,
    Results,
    prior_of,
    signals,
    weak_share,
)
from accfilter.message.message import BODY, Message
from accfilter.model.cascade import Model


def split_budget(budget: float, settings: Dns) -> tuple[float, float]:
    """Return the cascade's budget, and the share of messages that the rest affords look-ups for."""
    if budget >= 1:
        return 1.0, 1.0
    cascade_cost = 1 - settings.cost
    return min(budget / cascade_cost, 1.0), max(budget - cascade_cost, 0) / settings.cost


class Triage:
    """Spends a partial budget for look-ups on the messages closest to the tag threshold."""

    def __init__(self) -> None:
        self._distances: deque[float] = deque(maxlen=100)
        self._credit = 0.0

    def admits(self, distance: float, share: float) -> bool:
        self._distances.append(distance)
        self._credit = min(self._credit + share, 10)
        closer = sum(other < distance for other in self._distances)
        if self._credit < 1 or closer >= share * len(self._distances):
            return False
        self._credit -= 1
        return True


def step_of(message: Message) -> int:
    return CONTENT_STEP if message.looked_up == BODY else ENVELOPE_STEP


def weights_of(
    results: Results, step: int, model: Model, settings: Dns
) -> tuple[dict[str, float], dict[str, float]]:
    """Return the signals' fitted weights, and the priors of those that have none."""
    weights, priors = model.evidence[step].weights, DEFAULT_PRIORS | settings.priors
    fitted, assumed = {}, {}
    for signal in signals(results, step):
        if signal in weights:
            fitted[signal] = weights[signal]
        elif (share := weak_share(signal)) is not None:
            full = f"{signal.partition('=')[0]}={LISTED}"
            assumed[signal] = share * weights.get(full, prior_of(full, priors))
        else:
            assumed[signal] = prior_of(signal, priors)
    return fitted, assumed


def points(
    model: Model, settings: Dns, results: Iterable[tuple[str, str]], step: int
) -> list[Points]:
    fitted, priors = weights_of(dict(results), step, model, settings)
    found = []
    for signal, weight in (fitted | priors).items():
        if weight:
            may_reject = signal in fitted and (weight < 0 or weak_share(signal) is None)
            found.append(Points(f"dns:{signal}", log_odds=weight, may_reject=may_reject))
    total = sum(priors.values())
    if abs(total) > settings.prior_cap:
        excess = total - math.copysign(settings.prior_cap, total)
        found.append(Points("dns:prior_cap", log_odds=-excess))
    return found
