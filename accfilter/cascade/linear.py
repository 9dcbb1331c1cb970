"""A linear classifier over one stage's hashed features."""

import numpy as np
from numpy.typing import NDArray

from accfilter.features import Stage
from accfilter.features.hashing import Hashed, gram_value

_total = np.add.reduce


class Linear:
    def __init__(self, stage: Stage, weights: NDArray[np.floating], bias: float) -> None:
        self.stage = stage
        # Rounded as the model file stores them, so that saving a model changes no score.
        self.weights = weights.astype(np.float16).astype(np.float32)
        self.bias = bias
        self._weight_at = self.weights.data.__getitem__  # For a few slots this beats numpy.

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        """Let the supervisor send it to its workers."""
        return Linear, (self.stage, self.weights.astype(np.float16), self.bias)

    def margin(self, features: Hashed) -> float:
        """Return this stage's own log-odds. Where nothing is known they are even."""
        tokens, grams = features
        margin = self.bias + self.stage.token_value * sum(map(self._weight_at, tokens))
        if count := len(grams):
            return margin + float(_total(self.weights.take(grams, mode="clip"))) * gram_value(count)
        return margin if tokens else 0.0
