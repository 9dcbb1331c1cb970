"""Adaptation on the ECML-PKDD 2006 data, and from the SpamAssassin corpus to TREC 2007.

Each method's C is chosen on the tuning files. Task A has no other training file, so its figure is
on tuning data too.
"""

import dataclasses
import random

import numpy as np
from scipy.sparse import vstack
from scipy.stats import norm
from sklearn.datasets import load_svmlight_files
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import KFold
from sklearn.naive_bayes import MultinomialNB
from sklearn.preprocessing import normalize

from accfilter.cascade import modelfile
from accfilter.training import evaluation, tritraining
from accfilter.training.adapt import MOST_OF_A_SET, adapt
from accfilter.training.corpus import Corpus
from accfilter.training.tritraining import Problem
from benchmarks import common

CS = (0.015, 0.1, 1.0, 10.0)


def naive_bayes(problem, c):
    joint = MultinomialNB(alpha=c).fit(*problem[:2]).predict_joint_log_proba(problem.inbox)
    return joint[:, 1] - joint[:, 0]


def plain_svm(problem, c):
    return tritraining.svm(*problem[:2], c).scores(problem.inbox)


def transductive_svm(problem, c):
    """Joachims' scheme (1999): hold the class ratio, and raise the inbox's weight step by step."""
    labelled, is_spam, inbox = problem[:3]
    rows, scores = vstack([labelled, inbox], "csr"), plain_svm(problem, c)
    for weight in np.repeat(np.geomspace(0.01, 1, 6), 2):
        guessed = scores > np.quantile(scores, 1 - is_spam.mean())
        weights = np.append(np.ones(len(is_spam)), np.full(len(guessed), weight))
        scores = tritraining.svm(rows, np.append(is_spam, guessed), c, weights).scores(inbox)
    return scores


METHODS = {
    "naive Bayes (C is its smoothing)": naive_bayes,
    "SVM": plain_svm,
    "transductive SVM": transductive_svm,
    "tri-training, published rule": lambda p, c: tritraining.published(p, c).scores(p.inbox),
    "tri-training, our default": lambda p, c: tritraining.by_confidence(p, c).scores(p.inbox),
}


def load(folder, labelled, inbox):
    rows, labels, inbox_rows, truth = load_svmlight_files([folder / labelled, folder / inbox])
    used = np.union1d(rows.indices, inbox_rows.indices)
    rows, inbox_rows = ((own[:, used] > 0).astype(float) for own in (rows, inbox_rows))
    for own in (rows, inbox_rows):
        own.indices, own.indptr = own.indices.astype(np.int32), own.indptr.astype(np.int32)
    return Problem(rows, labels > 0, inbox_rows), truth > 0


def information_gain(rows, is_spam):
    def entropy(spam, total):
        share = np.clip(spam / np.maximum(total, 1), 1e-12, 1 - 1e-12)
        return -total * (share * np.log(share) + (1 - share) * np.log(1 - share))

    spam, total = rows[is_spam].sum(axis=0).A1, rows.sum(axis=0).A1
    return -entropy(spam, total) - entropy(is_spam.sum() - spam, len(is_spam) - total)


def binormal_separation(rows, is_spam):
    """Forman (2003)"""
    spam, ham = (np.clip(rows[own].mean(axis=0).A1, 0.0005, 0.9995) for own in (is_spam, ~is_spam))
    return np.abs(norm.ppf(spam) - norm.ppf(ham))


def mean_auc(method, tasks, c, normalised=True, merit=None):
    results = []
    for (labelled, is_spam, inbox, *_), truth in tasks:
        kept = np.argsort(-merit(labelled, is_spam))[:1000] if merit else slice(None)
        rows = [
            normalize(own[:, kept]) if normalised else own[:, kept] for own in (labelled, inbox)
        ]
        results.append(roc_auc_score(truth, method(Problem(rows[0], is_spam, rows[1]), c)))
    return np.mean(results)


def ten_folds(problem, truth):
    """As in the paper, each fold leaves a tenth out of both the training rows and the inbox."""
    splits = (
        KFold(10, shuffle=True, random_state=0).split(own) for own in (problem.is_spam, truth)
    )
    return [
        (Problem(problem.labelled[rows], problem.is_spam[rows], problem.inbox[inbox]), truth[inbox])
        for (rows, _), (inbox, _) in zip(*splits, strict=True)
    ]


def on_ecml(given):
    folder = given.corpora / "ecml2006"
    task_a = load(folder, "task_a_labeled_tune_2000_rows.tf", "task_a_u00_tune.tf")
    tuning = [
        task_a,
        *(load(folder, "task_b_labeled_tune.tf", f"task_b_u0{n}_tune.tf") for n in range(2)),
    ]
    task_b = [
        load(folder, "task_b_labeled_train.tf", f"task_b_u{n:02}_eval_lab.tf") for n in range(15)
    ]
    sweeps, selections, results = [], [], []
    for name, method in METHODS.items():
        grid = {
            (c, normalised): mean_auc(method, tuning, c, normalised)
            for normalised in (True, False)
            for c in CS
        }
        sweeps.append((name, *(f"{auc:.3f}" for auc in grid.values())))
        best = (tritraining.DEFAULT_C, True) if "default" in name else max(grid, key=grid.get)
        merits = (None, information_gain, binormal_separation)
        selections.append(
            (name, *(f"{mean_auc(method, tuning, *best, merit):.3f}" for merit in merits))
        )
        figures = (
            f"{mean_auc(method, tasks, *best):.4f}" for tasks in (ten_folds(*task_a), task_b)
        )
        results.append((name, f"{best[0]:g}", "yes" if best[1] else "no", *figures))
    columns = [f"C = {c:g}{kind}" for kind in ("", ", raw") for c in CS]
    common.table(
        "Mean AUC on the three tuning inboxes, normalised and raw", ("Method", *columns), sweeps
    )
    columns = ("all features", "1,000 by information gain", "1,000 by bi-normal separation")
    common.table("Feature selection, on the tuning inboxes", ("Method", *columns), selections)
    common.table(
        "AUC", ("Method", "C", "normalised", "Task A, ten folds", "Task B, 15 inboxes"), results
    )


def across_corpora(given):
    model, dice = modelfile.load("starter"), random.Random(0)
    labelled = Corpus(dice.sample(common.spamassassin_examples(given.corpora), MOST_OF_A_SET))
    pool = common.trec_examples(given, common.TREC_CHOSEN_ON, common.TREC_CHOSEN_ON + 10_000)
    ham, spam = ([e for e in pool if e.is_spam == label] for label in (False, True))
    rows = []
    for share in (0.1, 0.3, 0.5, 0.9):
        inbox = dice.sample(spam, round(2000 * share)) + dice.sample(ham, round(2000 * (1 - share)))
        overlay = adapt(model, labelled, inbox).overlay
        before, after = (
            evaluation.summary(evaluation.trial(dataclasses.replace(model, overlay=own), inbox))
            for own in (None, overlay)
        )
        pairs = (
            f"{before[name]['value']:{form}} to {after[name]['value']:{form}}"
            for name, form in (("auc", ".4f"), ("spam_tagged", ".1%"), ("ham_tagged", ".1%"))
        )
        rows.append((f"{share:.0%}", "adapted" if overlay else "declined", *pairs))
    common.table(
        "The starter, adapted to 2,000 unlabelled TREC messages",
        ("Spam", "", "AUC", "spam tagged", "ham tagged"),
        rows,
    )


def main():
    given = common.parse(common.parser(__doc__))
    on_ecml(given)
    across_corpora(given)


if __name__ == "__main__":
    main()
