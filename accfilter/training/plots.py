"""The plots of an evaluation, as SVG in base64. Needs matplotlib, which is optional."""

import base64
import io
from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter
from sklearn.metrics import roc_curve

from accfilter.training.evaluation import Trial


def plots(tested: Trial, figures: Mapping[str, Any]) -> dict[str, str]:
    roc, cost, exits = (Figure((6, 3.6), layout="constrained").subplots() for _ in range(3))

    lost, caught, _ = roc_curve(tested.is_spam, tested.score)
    roc.step(np.maximum(lost, 0.5 / figures["ham"]), caught, where="post")
    roc.set(xscale="log", xlabel="ham lost", ylabel="spam caught")
    roc.xaxis.set_major_formatter(lambda share, _: f"{100 * share:g}%")

    points = figures["by_budget"]
    cost.plot([point["cost"] for point in points], [point["error"] for point in points], "o")
    cost.set(xlabel="mean cost, as the budget varies", ylabel="error", xlim=(0, 1), ylim=(0, None))

    places = np.arange(len(figures["exits"]))
    for label, offset in (("ham", -0.2), ("spam", 0.2)):
        shares = [stage[label]["value"] for stage in figures["exits"].values()]
        exits.bar(places + offset, shares, 0.4, label=label)
    exits.set_xticks(places, list(figures["exits"]))
    exits.legend()
    return {"ROC": _svg(roc), "Error against cost": _svg(cost), "Exits by stage": _svg(exits)}


def _svg(axes: Axes) -> str:
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.grid(alpha=0.3)
    figure, picture = axes.get_figure(), io.BytesIO()
    assert isinstance(figure, Figure)
    figure.savefig(picture, format="svg")
    return base64.b64encode(picture.getvalue()).decode()
