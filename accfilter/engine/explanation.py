"""Why a message scored as it did: each stage against its thresholds, and what weighed most."""

from collections import defaultdict
from typing import Any

import numpy as np

from accfilter.cascade.linear import Linear
from accfilter.engine.judge import Judge
from accfilter.engine.stored import played
from accfilter.features import BODY, extract
from accfilter.features.hashing import (
    GRAM_BYTES,
    Features,
    gram_bytes,
    gram_slots,
    gram_value,
    token_slots,
)
from accfilter.mail.stored import StoredMail


def explain(judge: Judge, mail: StoredMail, most: int) -> dict[str, Any]:
    """Describe every stage, those too that the cascade did not reach."""
    transaction = played(judge, mail)
    verdict, reading, model = transaction.finish(), transaction.reading, judge.model
    arrival = transaction.arrival
    arrival.scanner = None
    arrival.feed(mail.body)
    stages, margins = [], []
    for index, classifier in enumerate(model.classifiers):
        margins.append(classifier.margin(reading.acquire(index)))
        weighed = contributions(classifier, extract(index, arrival))
        heaviest = sorted(weighed.items(), key=lambda pair: -abs(pair[1]))[:most]
        low, high = reading.policy.accept_below[index], reading.policy.suspect_from[index]
        is_own_threshold = index == BODY or high < model.floors[0][index]
        stages.append(
            {
                "name": classifier.stage.name,
                "was_read": index <= reading.stage,
                "margin": margins[-1],
                "score": model.score(margins),
                "accept_below": _finite(low),
                "suspect_from": _finite(high) if is_own_threshold else None,
                "floor": _finite(reading.floor(index)),
                "features": [
                    {"feature": name, "weight": weight} for name, weight in heaviest if weight
                ],
            }
        )
    return {"verdict": verdict.as_record(), "stages": stages}


def contributions(classifier: Linear, features: Features) -> dict[str, float]:
    """Share a margin, less its bias, among the tokens and the words of the text."""
    stage, weighed = classifier.stage, defaultdict[str, float](float)
    for token, slot in zip(features.tokens, token_slots(features.tokens, stage.bits), strict=True):
        weighed[token] += stage.token_value * float(classifier.weights[slot])
    data = gram_bytes(features.text)
    slots, starts = np.unique(gram_slots(data, stage.bits), return_index=True)
    # A gram counts once, for the word that holds the middle of its first occurrence.
    word_at = np.cumsum(np.frombuffer(data, np.uint8) == ord(" "))[starts + GRAM_BYTES // 2 - 1]
    words = features.text.split(" ")
    totals = np.bincount(word_at, classifier.weights[slots] * gram_value(len(slots)), len(words))
    for word, total in zip(words, totals.tolist(), strict=True):
        weighed[f'the word "{word[:40]}"'] += total
    return weighed


def _finite(threshold: float) -> float | None:
    return threshold if np.isfinite(threshold) else None
