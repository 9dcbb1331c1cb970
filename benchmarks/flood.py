"""An open-loop flood at three times the rate that saturates the daemon with all stages forced."""

import contextlib
import multiprocessing
import os
import random
import signal
import threading
import time
from pathlib import Path

import numpy as np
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
_CALM_SECONDS, _AFTER_SECONDS = 2, 12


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
        share, is_over = (
            given.postfix_share if through_postfix else given.share,
            multiprocessing.Event(),
        )
        throttle = multiprocessing.Process(
            target=_throttle, args=(daemon.process.pid, share, is_over)
        )
        throttle.start()
        stack.callback(throttle.join)
        stack.callback(is_over.set)
        os.sched_setscheduler(throttle.pid, os.SCHED_FIFO, os.sched_param(1))
        address = daemon.address("milter")
        if through_postfix:
            address = stack.enter_context(rigs.postfix(address.port)).address()
        yield daemon, address


@contextlib.contextmanager
def watching(daemon):
    """Yield a list that fills with (time, budget)."""
    readings, is_over = [], threading.Event()

    def watch():
        while not is_over.wait(0.5):
            text = daemon.get("/metrics")[1]
            readings.append(
                (time.monotonic(), float(text.partition("\naccfilter_budget ")[2].split()[0]))
            )

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield readings
    finally:
        is_over.set()
        watcher.join()


def flooded(given, daemon, talk, address, scripts, is_spam, saturation, is_adaptive):
    phases = [(saturation / 4, _CALM_SECONDS), (3 * saturation, given.seconds)]
    phases += [(saturation / 4, _AFTER_SECONDS)] * is_adaptive
    with watching(daemon) as readings:
        # Postfix's listen queue is short, and a client dropped from it would wait for ever.
        began, clock = time.monotonic(), time.time()
        run = generator.open_loop(talk, address, scripts, phases, 100 if talk is SmtpTalk else 4000)
    over = _CALM_SECONDS + given.seconds
    during = (run.started >= _CALM_SECONDS) & (run.started < over)
    action, spam = (
        np.array([answer.action for answer in run.answers])[during],
        is_spam[run.which][during],
    )
    # Postfix's client cannot tell a tag from an acceptance, so those come from the log.
    ham_senders = {mail.envelope.sender for mail, label in given.mail if not label}
    verdicts = [v for v in daemon.verdicts() if v["time"] >= clock + _CALM_SECONDS][: during.sum()]
    logged = np.array(
        [
            (v["sender"] in ham_senders, v["action"] == "tag", v["action"] == "accept")
            for v in verdicts
        ]
    )
    times, budgets = np.array(readings).T - [[began], [0]]
    after = times > over
    late = times[after & (budgets < 1)]
    row = (
        *(f"{1000 * own:,.0f}" for own in np.quantile(run.latencies[during], [0.5, 0.99])),
        f"{np.sum(action[~spam] == 'reject')} of {np.sum(~spam):,}",
        f"{np.mean(action[~spam] == 'defer'):.2%}",
        f"{np.sum(logged[:, 0] & logged[:, 1]) / np.sum(~spam):.2%}",
        f"{np.sum(~logged[:, 0] & logged[:, 2]) / np.sum(spam):.1%}",
        f"{daemon.metric('unscored_total') / during.sum():.1%}",
        np.sum(action == "error"),
        f"{late.max(initial=over) - over:.1f}" * is_adaptive,
        str(np.sum(np.diff(budgets[times > over + 1]) < 0)) * is_adaptive,
    )
    return row, (run, times, budgets)


def compare(given, title, through_postfix):
    talk = SmtpTalk if through_postfix else MilterTalk
    scripts, is_spam = (
        [talk.script_for(mail) for mail, _ in given.mail],
        np.array([s for _, s in given.mail]),
    )
    rows, traces, saturation = [], {}, None
    for name, settings in VARIANTS.items():
        with under_test(given, through_postfix, settings) as (daemon, address):
            if saturation is None:
                generator.closed_loop(talk, address, scripts, 200)
                saturation = generator.closed_loop(
                    talk, address, scripts, 600 if through_postfix else 3000
                ).rate
            row, traces[name] = flooded(
                given, daemon, talk, address, scripts, is_spam, saturation, not settings
            )
        rows.append((name, *row))
    common.table(
        f"{title}: {3 * saturation:,.0f} messages a second for {given.seconds} s", _HEADER, rows
    )
    return traces


def plot(traces, path):
    figure = Figure((7, 4.2), layout="constrained")
    latency, budget = figure.subplots(2, sharex=True)
    for name, (run, times, budgets) in traces.items():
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
    parser.add_argument("--seconds", type=int, default=10, help="how long the flood lasts")
    parser.add_argument("--share", type=float, default=0.5, help="of the time, for the daemon")
    parser.add_argument(
        "--postfix-share", type=float, default=0.15, help="the same, behind Postfix"
    )
    parser.add_argument(
        "--routes", nargs="+", choices=["milter", "postfix"], default=["milter", "postfix"]
    )
    parser.add_argument("--plot", type=Path, help="draw the first flood into this file")
    namespace.enter()
    given = common.parse(parser)
    common.trec_model(given)
    pool = common.trec_mail(given, common.TREC_TRAINING, common.TREC_CHOSEN_ON)
    ham, spam = ([pair for pair in pool if pair[1] == label] for label in (False, True))
    for route in given.routes:
        for mix, spam_count in (("90% spam", 2700), ("90% ham", 300)):
            given.mail = random.Random(0).sample(spam[:spam_count] + ham[: 3000 - spam_count], 3000)
            traces = compare(given, f"{route}, {mix}", route == "postfix")
            if given.plot:
                plot(traces, given.plot)
                given.plot = None


if __name__ == "__main__":
    main()
