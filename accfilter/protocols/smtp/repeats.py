"""Recognising Postfix's repeats: after a refusal of MAIL it dials its filter anew per recipient."""

from collections.abc import Hashable

from accfilter.engine.judge import Judge
from accfilter.verdict import Verdict

_SECONDS = 5
_MOST = 1000


class RecentRefusals:
    """Gives a repeat the same answer and id, so that one message is counted once."""

    def __init__(self) -> None:
        self._refusals: dict[Hashable, tuple[Judge, Verdict]] = {}

    def get(self, key: Hashable, judge: Judge) -> Verdict | None:
        judged_by, refusal = self._refusals.get(key, (None, None))
        if judged_by is judge and refusal and judge.around.clock() - refusal.time < _SECONDS:
            return refusal
        return None

    def put(self, key: Hashable, judge: Judge, refusal: Verdict) -> None:
        oldest = next(iter(self._refusals), None)
        if oldest is not None and self._refusals[oldest][0] is not judge:
            self._refusals.clear()  # Or they would keep a replaced model in memory.
        elif len(self._refusals) >= _MOST:
            del self._refusals[oldest]
        self._refusals[key] = (judge, refusal)
