"""Examples as sparse matrices, with the weight that each should have in a fit."""

import functools
from collections import Counter
from collections.abc import Hashable, Sequence

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_matrix

from accfilter.cascade.search import Floats
from accfilter.features import CONNECT, STAGES, Arrival, Stage, extract
from accfilter.features.hashing import Hashed, gram_value, hashed
from accfilter.features.views import NO_NAME, seen_through
from accfilter.training.examples import Example

Mask = NDArray[np.bool_]


def matrix(stage: Stage, rows: Sequence[Hashed]) -> csr_matrix:
    """Build the matrix whose product with a `Linear`'s weights gives its margins."""
    ends = np.cumsum([0, *(len(tokens) + len(grams) for tokens, grams in rows)], dtype=np.int32)
    slots = np.empty(ends[-1], np.int32)
    values = np.empty(ends[-1], np.float32)
    for start, end, (tokens, grams) in zip(ends[:-1], ends[1:], rows, strict=True):
        middle = start + len(tokens)
        slots[start:middle], values[start:middle] = tokens, stage.token_value
        slots[middle:end], values[middle:end] = grams, gram_value(len(grams))
    return csr_matrix((values, slots, ends), shape=(len(rows), 1 << stage.bits))


class Dataset:
    def __init__(self, examples: Sequence[Example], user_share: float = 1.0) -> None:
        self.examples = examples
        self.is_spam: Mask = np.array([example.is_spam for example in examples], bool)
        self.senders = np.array([example.sender for example in examples], object)
        self.matrices = [
            matrix(stage, [example.features[index] for example in examples])
            for index, stage in enumerate(STAGES)
        ]
        # One busy list, or one spam run, must not be all that a class looks like.
        damping = np.minimum(
            _damped([(example.is_spam, example.sender) for example in examples]),
            _damped([(example.is_spam, example.checksum) for example in examples]),
        )
        self.is_correction: Mask = np.array([example.is_correction for example in examples], bool)
        self.weights: Floats = np.where(self.is_correction, 1, damping) * [
            e.weight for e in examples
        ]
        users = np.array([example.user for example in examples], object)
        for members in (self.is_spam, ~self.is_spam):
            self.weights[members] = _capped(self.weights[members], users[members], user_share)

    def envelope_matrix(self, stage: int, view: int) -> csr_matrix:
        """Return an envelope stage's rows as they would be with part of the client unknown."""
        arrivals = (Arrival(seen_through(view, example.envelope)) for example in self.examples)
        return matrix(
            STAGES[stage], [hashed(extract(stage, own), STAGES[stage].bits) for own in arrivals]
        )

    @functools.cached_property
    def addresses_alone(self) -> csr_matrix:
        return self.envelope_matrix(CONNECT, NO_NAME)

    def __len__(self) -> int:
        return len(self.examples)


def _capped(weights: Floats, users: NDArray[np.object_], share: float) -> Floats:
    """Scale down any user who weighs more than the share. The site's own mail has no user."""
    names, user = np.unique(users, return_inverse=True)
    if len(names) < 2:
        return weights
    totals = capped = np.bincount(user, weights)
    for _ in range(100):
        capped = np.where(
            names == "", totals, np.minimum(totals, max(share, 1 / len(names)) * capped.sum())
        )
    return np.asarray(weights * (capped / np.maximum(totals, 1e-12))[user])


def _damped(keys: Sequence[Hashable]) -> Floats:
    """Make n examples with one key count as √n."""
    counts = Counter(keys)
    return np.array([counts[key] ** -0.5 for key in keys])
