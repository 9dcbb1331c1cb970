"""An open-loop flood at three times the rate that saturates the daemon with all stages forced."""

import contextlib
import multiprocessing
import os
import random
import signal
import statistics
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil
from matplotlib.figure import Figure

from benchmarks import common, generator, rigs
from benchmarks.generator import MilterTalk, SmtpTalk
from testbed import namespace

VARIANTS = {"all stages": {"all_stages": True}, "budget pinned at 1": {"budget": 1}, "adaptive": {}}
_HEADER = (
    *("", "p50 ms", "p99 ms", "ham refused", "ham deferred", "ham tagged", "spam missed"),
    *("unscored", "no answer", "s until full budget", "falls after the flood"),
)
_PERIOD_SECONDS = 0.008
_CALM_SECONDS, _AFTER_SECONDS = 2, 10
# A message that came round again would count as a retry, and be read in full.
_MIXES = {"90% spam": (10_800, 1200), "90% ham": (600, 5400)}


class Flood(NamedTuple):
    p99: float
    row: tuple
    run: generator.Run
    times: np.ndarray
    budgets: np.ndarray


def _throttle(pid, share, is_over):
    while not is_over.is_set():
        os.kill(pid, signal.SIGSTOP)
        time.sleep(_PERIOD_SECONDS * (1 - share))
        os.kill(pid, signal.SIGCONT)
        time.sleep(_PERIOD_SECONDS * share)


@contextlib.contextmanager
def under_test(given, through_postfix, settings):
    """The daemon may run for only part of the time, as on a slower machine.

    On two cores, neither the generator nor Postfix could otherwise offer three times what it takes.
    """
    with contextlib.ExitStack() as stack:
        daemon = stack.enter_context(
            rigs.accfilter(given, milter=True, log_format="json", **settings)
        )
        address = daemon.address("milter")
        if through_postfix:
            address = stack.enter_context(rigs.postfix(address)).address()
            # Unfiltered mail, so that Postfix has started its processes, as on a busy site.
            warming = [SmtpTalk.script_for(mail, None) for mail, _ in given.mail[:600]]
            generator.closed_loop(SmtpTalk, address, warming, connections=60)
        share = given.postfix_share if through_postfix else given.share
        is_over = multiprocessing.Event()
        throttle = multiprocessing.Process(
            target=_throttle, args=(daemon.process.pid, share, is_over)
        )
        throttle.start()
        stack.callback(throttle.join)
        stack.callback(is_over.set)
        os.sched_setscheduler(throttle.pid, os.SCHED_FIFO, os.sched_param(2))
        # Or a busy Postfix would take from its share, and it would be slower in the flood only.
        for thread in psutil.Process(daemon.process.pid).threads():
            os.sched_setscheduler(thread.id, os.SCHED_RR, os.sched_param(1))
        yield daemon, address


def saturating_rate(talk, address, scripts):
    count = 200 if talk is SmtpTalk else 1000
    pieces = [scripts[start : start + count] for start in range(0, 3 * count, count)]
    generator.closed_loop(talk, address, scripts[-100:])
    return statistics.median(generator.closed_loop(talk, address, own).rate for own in pieces)


def flooded(given, daemon, talk, address, scripts, saturation, is_adaptive):
    phases = [(saturation / 4, _CALM_SECONDS), (3 * saturation, given.seconds)]
    phases += [(saturation / 4, _AFTER_SECONDS)] * is_adaptive
    began = time.time()
    # Postfix's listen queue is short, and a client dropped from it would wait for ever.
    run = generator.open_loop(talk, address, scripts, phases, 100 if talk is SmtpTalk else 4000)
    verdicts = daemon.verdicts(run.filtered)
    times, budgets = np.array([(own["time"] - began, own["budget"]) for own in verdicts]).T
    over = _CALM_SECONDS + given.seconds
    during = (run.started >= _CALM_SECONDS) & (run.started < over)
    action = np.array([answer.action for answer in run.answers])[during]
    spam = np.array([is_spam for _, is_spam in given.mail])[run.which][during]
    # Postfix's client cannot tell a tag from an acceptance, so those come from the log.
    ham_senders = {mail.envelope.sender for mail, is_spam in given.mail if not is_spam}
    logged = verdicts[np.sum(run.started < _CALM_SECONDS) :][: during.sum()]
    ham_tagged = sum(own["sender"] in ham_senders and own["action"] == "tag" for own in logged)
    spam_missed = sum(
        own["sender"] not in ham_senders and own["action"] == "accept" for own in logged
    )
    late = times[(times > over) & (budgets < 1)]
    row = (
        *(f"{1000 * own:,.0f}" for own in np.quantile(run.latencies[during], [0.5, 0.99])),
        f"{np.sum(action[~spam] == 'reject')} of {np.sum(~spam):,}",
        f"{np.mean(action[~spam] == 'defer'):.2%}",
        f"{ham_tagged / np.sum(~spam):.2%}",
        f"{spam_missed / np.sum(spam):.1%}",
        f"{daemon.metric('unscored_total') / during.sum():.1%}",
        np.sum(action == "error"),
        f"{late.max(initial=over) - over:.1f}" * is_adaptive,
        str(_falls(times, budgets, over + 1)) * is_adaptive,
    )
    return Flood(1000 * np.quantile(run.latencies[during], 0.99), row, run, times, budgets)


def _falls(times, budgets, since):
    """Verdicts are not quite in the order of their budgets, so each half second gives one reading."""
    _, firsts = np.unique((2 * times[times > since]).astype(int), return_index=True)
    return np.sum(np.diff(budgets[times > since][firsts]) < 0)


def compare(given, title, through_postfix):
    talk = SmtpTalk if through_postfix else MilterTalk
    scripts = [talk.script_for(mail) for mail, _ in given.mail]

    def flood(name, saturation):
        with under_test(given, through_postfix, VARIANTS[name]) as (daemon, address):
            return flooded(given, daemon, talk, address, scripts, saturation, name == "adaptive")

    # The machine's speed drifts, so each adaptive run has the rate measured just before it.
    runs = []
    for _ in range(given.runs):
        with under_test(given, through_postfix, VARIANTS["all stages"]) as (_, address):
            saturation = saturating_rate(talk, address, scripts)
        runs.append((saturation, flood("adaptive", saturation)))
    runs.sort(key=lambda run: run[1].p99)
    saturation, middle = runs[len(runs) // 2]
    floods = {name: flood(name, saturation) for name in given.beside} | {"adaptive": middle}
    common.table(
        f"{title}: {3 * saturation:,.0f} messages a second for {given.seconds} s. "
        f"The adaptive runs' p99: {', '.join(f'{own.p99:.0f}' for _, own in runs)} ms",
        _HEADER,
        [(name, *own.row) for name, own in floods.items()],
    )
    return floods


def plot(floods, path):
    figure = Figure((7, 4.2), layout="constrained")
    latency, budget = figure.subplots(2, sharex=True)
    for name, (_, _, run, times, budgets) in floods.items():
        slots, slot = np.unique((run.started * 2).astype(int), return_inverse=True)
        worst = [1000 * np.quantile(run.latencies[slot == n], 0.99) for n in range(len(slots))]
        [line] = latency.semilogy(slots / 2, worst, label=name)
        budget.plot(times, budgets, color=line.get_color())
    latency.set(ylabel="p99 latency, ms")
    latency.legend()
    budget.set(xlabel="seconds", ylabel="budget", ylim=(0, 1.05), xlim=(0, run.started.max()))
    figure.savefig(path)


def main():
    parser = common.parser(__doc__)
    parser.add_argument("--seconds", type=int, default=5, help="how long the flood lasts")
    parser.add_argument("--share", type=float, default=0.5, help="of the time, for the daemon")
    parser.add_argument(
        "--postfix-share", type=float, default=0.15, help="the same, behind Postfix"
    )
    parser.add_argument(
        "--routes", nargs="+", choices=["milter", "postfix"], default=["milter", "postfix"]
    )
    parser.add_argument("--runs", type=int, default=5, help="adaptive floods; the median is shown")
    fixed = [name for name, settings in VARIANTS.items() if settings]
    parser.add_argument("--beside", nargs="*", choices=fixed, default=fixed)
    parser.add_argument("--plot", type=Path, help="draw the first flood into this file")
    namespace.enter()
    given = common.parse(parser)
    common.trec_model(given)
    pool = common.trec_mail(given, common.TREC_TRAINING, 4 * common.TREC_TRAINING)
    ham, spam = ([pair for pair in pool if pair[1] == label] for label in (False, True))
    for route in given.routes:
        for mix, (spam_count, ham_count) in _MIXES.items():
            mixed = spam[:spam_count] + ham[:ham_count]
            given.mail = random.Random(0).sample(mixed, len(mixed))
            floods = compare(given, f"{route}, {mix}", route == "postfix")
            if given.plot:
                plot(floods, given.plot)
                given.plot = None


if __name__ == "__main__":
    main()
