"""What adaptation adds to a model: a second opinion on a whole message, used only for tagging."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from accfilter.features import BODY, HEADERS, STAGES
from accfilter.features.hashing import Hashed, gram_value

ADAPTED_STAGES = (HEADERS, BODY)


@dataclass(frozen=True)
class Overlay:
    """Sparse, so that a daemon can hold one for each of a thousand users."""

    slots: NDArray[np.uint32]
    """Rising, and counted through the adapted stages' tables laid end to end."""
    weights: NDArray[np.float32]
    bias: float
    model_share: float
    """What the model's own score still counts for."""
    tag_threshold: float

    def score(self, model_score: float, features: Sequence[Hashed]) -> float:
        total, offset = self.model_share * model_score + self.bias, 0
        for stage in ADAPTED_STAGES:
            tokens, grams = features[stage]
            total += STAGES[stage].token_value * self._sum(np.array(tokens, np.uint32) + offset)
            total += gram_value(len(grams)) * self._sum(grams + offset)
            offset += 1 << STAGES[stage].bits
        return total

    def _sum(self, wanted: NDArray[np.uint32]) -> float:
        places = self.slots.searchsorted(wanted)
        is_there = self.slots.take(places, mode="clip") == wanted
        return float(self.weights[places[is_there]].sum())
