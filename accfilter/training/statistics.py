"""Rates and AUC, with 95% intervals."""

import math

import numpy as np
from scipy.stats import beta, rankdata

from accfilter.cascade.search import Floats
from accfilter.training.dataset import Mask


def interval(count: int, total: int) -> tuple[float, float]:
    """Return the exact interval for a proportion (Clopper and Pearson)."""
    low = float(beta.ppf(0.025, count, total - count + 1)) if count else 0.0
    high = float(beta.ppf(0.975, count + 1, total - count)) if count < total else 1.0
    return low, high


def rate(outcomes: Mask) -> dict[str, float]:
    count, total = int(outcomes.sum()), len(outcomes)
    low, high = interval(count, total)
    return {"value": count / max(total, 1), "low": low, "high": high, "count": count, "of": total}


def auc(is_spam: Mask, scores: Floats) -> dict[str, float]:
    """Return the area under the ROC curve, with DeLong's interval."""
    ranks = rankdata(scores)
    beaten = [
        (ranks[members] - rankdata(scores[members])) / (~members).sum()
        for members in (is_spam, ~is_spam)
    ]
    value = float(beaten[0].mean())
    reach = 1.96 * math.sqrt(sum(shares.var() / len(shares) for shares in beaten))
    return {"value": value, "low": max(value - reach, 0.0), "high": min(value + reach, 1.0)}


def caught_at(ham_loss: float, is_spam: Mask, scores: Floats) -> Mask:
    """Say which spam is above the lowest threshold that loses at most that share of ham."""
    ham = np.sort(scores[~is_spam])
    return np.asarray(scores[is_spam] > ham[-1 - int(ham_loss * len(ham))])
