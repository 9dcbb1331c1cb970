"""The score: the cascade reads stage by stage, until a margin clears γ or the message ends.

It is the table's last check, and the only one with state, which is how far it has read.
"""

import math
import random
from collections.abc import Sequence

from accfilter.checks import look_ups
from accfilter.checks.early_refusals import may_refuse_unread
from accfilter.checks.findings import (
    NEEDS_BODY,
    NEEDS_DNS,
    WANTS_WHOLE_SCORE,
    Accept,
    Doubt,
    Finding,
    Points,
    Reject,
    Score,
    Tag,
)
from accfilter.checks.site import Recipient, Site
from accfilter.common.load import LoadState
from accfilter.common.verdict import Reason
from accfilter.message.message import BODY, CONNECT, HEADERS, MAIL, Message
from accfilter.model.cascade import ADAPTED_STAGES, Overlay
from accfilter.model.features.senders import view_of
from accfilter.model.run import CascadeRun, Categorizer

_HAM = Accept(Reason.HAM, "Its score is under the threshold for spam.")
_SPAM = Tag(Reason.SPAM, "Its score is over the threshold for spam.")
_EARLY_HAM = Accept(Reason.EARLY_HAM, "It looked like real mail before all of it had been read.")
_EARLY_SPAM = Tag(Reason.EARLY_SPAM, "It looked like spam before all of it had been read.")
_REFUSALS = {
    reason: Reject(reason, sentence)
    for reason, sentence in {
        Reason.REFUSAL_FLOOR: "Its score is well above that of any real mail in the training.",
        Reason.DNS_EVIDENCE: "Block lists or failed authentication took its score past the limit.",
        Reason.EARLY_SPAM: _EARLY_SPAM.sentence,
    }.items()
}
_MODELS_DISAGREE = Doubt(Reason.SPAM, "The adapted model takes it for ham, so it was not refused.")


def _rejectable(points: Sequence[Points]) -> float:
    return sum([added.log_odds for added in points if added.may_reject]) if points else 0.0


class Scoring:
    def __init__(
        self, message: Message, site: Site, load: LoadState, triage: look_ups.Triage
    ) -> None:
        model, budget, self._look_up_share = site.model, load.budget, 0.0
        if site.looks_up:
            budget, self._look_up_share = look_ups.split_budget(budget, site.settings.dns)
        self._message, self._site, self._triage = message, site, triage
        policy = model.table.policy(budget, load.delta)
        self.cascade = CascadeRun(model, policy, message)
        if load.reads_strangers:
            self.cascade.distrust_sender()
        sorts = message.arrival.shows_content and model.idle_plan
        self._categorizer = Categorizer.under(model, policy, load.budget) if sorts else None
        self._reads_all = site.settings.all_stages
        self._early: Score | None = None
        """The score at which a stage before the last decided."""
        self._triaged: dict[int, bool] = {}
        self._is_drawn_for_audit = random.random() < site.settings.learning.audit_share
        self.is_audited = False
        self.score: Score | None = None
        """As it was last added up."""

    def check(
        self, recipient: Recipient, points: Sequence[Points], reads_all: bool
    ) -> list[Finding]:
        """`points` are the other checks'. With `reads_all`, only the last stage may decide."""
        message = self._message
        may_stop = not (reads_all or self._reads_all) or (
            message.is_complete and message.stage == HEADERS
        )
        if may_stop and (score := self._read_until_decided()):
            self.score = score
            finding = self._by_threshold(score, recipient.shift)
            if isinstance(finding, Reject):
                finding = self._early_refusal(finding, score, recipient)
            if finding is None:
                return [WANTS_WHOLE_SCORE, *self.check(recipient, points, reads_all=True)]
            return [finding, *self._sort(score)]
        if message.stage < BODY:
            if not message.arrival.shows_content:  # The envelope's score is all that it will get.
                self._read_until_decided()
                self.cascade.read_through(message.stage)
            self.score = None
            return self._needs(may_stop)
        self.cascade.read_through(BODY)
        score, findings = self._whole_score(points)
        self.score = score
        findings += filter(None, [self._by_threshold(score, recipient.shift)])
        # Look-ups only add to a refusal, so one that stands without them saves their cost.
        if (not score.rejection or self._site.settings.all_stages) and self._affords_look_ups():
            return [*findings, NEEDS_DNS]
        return findings + self._sort(score)

    def _early_refusal(self, refusal: Reject, score: Score, recipient: Recipient) -> Finding | None:
        """Return the refusal, or what it waits for, or None if the message is to be read on."""
        message = self._message
        if score.stage <= MAIL:
            answer = may_refuse_unread(message, self._site, recipient, self._is_client_redeemed)
            if answer is not True:
                return answer or None
        # A few early refusals are read on, to see whether the whole message bears them out.
        if self._is_drawn_for_audit and message.arrival.shows_content:
            self._reads_all = self.is_audited = True
            return None
        return refusal

    def _is_client_redeemed(self) -> bool:
        """Whether the envelope takes the score back under the threshold that the client had passed."""
        if self._early is None or self._early.stage > CONNECT:
            return False
        cascade = self.cascade
        threshold = cascade.model.reject_thresholds[view_of(self._message.envelope)][CONNECT]
        cascade.read_through(MAIL)
        return cascade.scores[MAIL] < threshold

    def _needs(self, may_stop: bool) -> list[Finding]:
        message = self._message
        if message.stage == HEADERS:
            return [NEEDS_BODY, NEEDS_DNS] if self._look_up_share else [NEEDS_BODY]
        is_due = message.stage == MAIL and (may_stop or not message.arrival.shows_content)
        return [NEEDS_DNS] if is_due and self._affords_look_ups() else []

    def _affords_look_ups(self) -> bool:
        message, share = self._message, self._look_up_share
        if share <= 0 or message.looked_up >= message.stage:
            return False
        # With few look-ups to spend, wait until the content shows which messages need them.
        if share < 1 and message.is_complete and message.stage not in self._triaged:
            distance = abs(self.cascade.score - self._site.model.tag_threshold)
            self._triaged[message.stage] = self._triage.admits(distance, share)
        return share >= 1 or self._triaged.get(message.stage, False)

    def _read_until_decided(self) -> Score | None:
        cascade, last = self.cascade, min(self._message.stage, HEADERS)
        if self._early is None and cascade.stage == self._message.looked_up == MAIL:
            self._weigh_early()  # Again, now with what the envelope's look-ups found.
        while self._early is None and cascade.stage < last and not self._reads_all:
            cascade.read_next_stage()
            self._weigh_early()
        return None if self._reads_all else self._early

    def _weigh_early(self) -> None:
        reject_threshold, tag_threshold = self.cascade.thresholds()
        # Most stages decide nothing, and adding up after each would slow every message.
        if tag_threshold is not None or self._rejection((), reject_threshold)[0]:
            self._early = self._added_up((), (), reject_threshold, tag_threshold)

    def _whole_score(self, points: Sequence[Points]) -> tuple[Score, list[Finding]]:
        cascade, findings = self.cascade, list[Finding]()
        reject_threshold, tag_threshold = cascade.thresholds()
        adaptation = []
        if overlay := self._overlay():
            adapted, tag_threshold = (
                self._adapted(overlay),
                overlay.tag_threshold_with(cascade.model),
            )
            adaptation.append(Points("adaptation", log_odds=adapted - cascade.score))
            if adapted < tag_threshold:
                findings.append(_MODELS_DISAGREE)
        return self._added_up(points, adaptation, reject_threshold, tag_threshold), findings

    def _evidence(self) -> Sequence[Points]:
        message, site = self._message, self._site
        if message.looked_up < MAIL:
            return ()
        return site.points_for(tuple(message.evidence.items()), look_ups.step_of(message))

    def _rejection(self, points: Sequence[Points], threshold: float) -> tuple[Reason | None, float]:
        """Return the reason to refuse, if there is one, and the sum of all that may reject."""
        message, cascade = self._message, self.cascade
        rejectable = cascade.score + _rejectable(points)
        rejection = Reason.REFUSAL_FLOOR if rejectable >= threshold else None
        rejectable += _rejectable(self._evidence())
        # A step's threshold was calibrated with the cascade's score at that very stage.
        if rejection is None and message.looked_up == cascade.stage:
            fitted = self._site.model.evidence[look_ups.step_of(message)].reject_threshold
            if rejectable >= max(fitted, threshold):
                rejection = Reason.DNS_EVIDENCE
        return rejection, rejectable

    def _added_up(
        self,
        points: Sequence[Points],
        adaptation: Sequence[Points],
        reject_threshold: float,
        tag_threshold: float | None,
    ) -> Score:
        cascade, (rejection, rejectable) = self.cascade, self._rejection(points, reject_threshold)
        total, contributions = cascade.score, cascade.contributions()
        for added in (*self._evidence(), *points, *adaptation):
            total += added.log_odds
            contributions += ((added.name, added.log_odds, added.may_reject),)
        if not math.isfinite(total):
            raise ArithmeticError(f"a contribution is not a finite number: {contributions}")
        return Score(cascade.stage, contributions, total, rejectable, tag_threshold, rejection)

    def _overlay(self) -> Overlay | None:
        """A message has one header for all, so a personal model counts only if all are its user."""
        site = self._site
        users = (
            set(map(site.personal_users.match, self._message.recipients)) if site.personal else ()
        )
        user = next(iter(users)) if len(users) == 1 else None
        return site.personal[user] if user else site.model.overlay

    def _adapted(self, overlay: Overlay) -> float:
        # An overlay can be older than the site's model, and then needs other features.
        cascade = self.cascade
        is_shared = overlay.feature_set is cascade.model.feature_set
        features = {
            stage: cascade.acquire(stage)
            if is_shared
            else overlay.feature_set.acquire(stage, self._message)
            for stage in ADAPTED_STAGES
        }
        return overlay.score(cascade.score, features)

    def _by_threshold(self, score: Score, shift: float) -> Finding | None:
        """Return None where a raised `required_score` leaves an early stage's word in doubt.

        The score refuses nothing that is under it.
        """
        site, is_early = self._site, score.stage < BODY
        threshold = site.model.tag_threshold if score.tag_threshold is None else score.tag_threshold
        if score.rejection:
            base = site.model.tag_threshold if is_early else threshold
            if shift <= 0 or score.total >= base + shift:
                return _REFUSALS[score.rejection]
            return None if is_early else _HAM
        if score.total < threshold + shift:
            return (_EARLY_HAM if score.total < threshold else None) if is_early else _HAM
        if not is_early:
            return _SPAM
        is_sure = site.settings.refuse_under_load and score.rejectable >= threshold + max(shift, 0)
        return _REFUSALS[Reason.EARLY_SPAM] if is_sure else _EARLY_SPAM

    def _sort(self, score: Score) -> list[Finding]:
        """Ham goes on to its category and its tags, which may take stages that the score did not."""
        categorizer, stage = self._categorizer, self._message.stage
        if categorizer is None or not score.is_ham or stage < HEADERS:
            return []
        categorizer.advance(self.cascade, stage)
        return [] if categorizer.is_done or stage == BODY else [NEEDS_BODY]

    def so_far(self, points: Sequence[Points]) -> Score | None:
        """Return the score of what has been read, for the record of a decision that needed none."""
        if self.cascade.stage < 0:
            return None
        if self._early is None and self.cascade.stage >= HEADERS:
            self.cascade.read_through(self._message.stage)
        return self._added_up(points, (), math.inf, None)

    def category_and_tags(self, score: Score) -> tuple[str | None, tuple[str, ...]]:
        categorizer, model = self._categorizer, self._site.model
        if not (score.is_ham and self._message.arrival.shows_content):
            return None, ()
        tags = categorizer.tags if categorizer and model.tags else ()
        if model.has_trait_categories:
            return self.cascade.trait_category(), tags
        return (categorizer and categorizer.category) or None, tags

    @property
    def cost(self) -> float:
        acquired, site = len(self.cascade.features), self._site
        cost = site.model.costs[acquired - 1] if acquired else 0.0
        if not site.looks_up:
            return cost
        steps = look_ups.step_of(self._message) + 1 if self._message.looked_up >= MAIL else 0
        return round(cost + site.settings.dns.cost * (steps / 2 - cost), 4)
