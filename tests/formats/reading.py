"""Reading a format's fixtures whole, into plain values."""

import json

from accfilter.cascade import modelfile, personal
from accfilter.engine.judge import Allowance
from accfilter.engine.stored import played
from accfilter.evidence.signals import Findings
from accfilter.features import BODY
from accfilter.store.contract import Shelf
from accfilter.store.query import Query
from tests.dialogue import judge_with
from tests.samples import stored


def scores(folder, messages):
    model, rows = modelfile.load(folder / "site.model"), []
    assert model.fault is None
    for budget, recipient, settings in (
        (1, None, {}),
        (1, None, {"all_stages": True}),
        (0.3, None, {}),
        (1, "ann@example.net", {}),
        (1, None, {"dns": {"resolver": "127.0.0.1:9"}}),
    ):
        judge = judge_with(model, Allowance(budget), **settings)
        judge.personal = dict([personal.load(folder / "personal.model")])
        for message in messages:
            transaction = played(judge, stored(message.encode()), recipient)
            if transaction.question(BODY):
                transaction.informed(Findings({"block:zen": "listed"}))
            verdict = transaction.finish()
            rows.append([f"{verdict.action} {verdict.stage} {verdict.category}", verdict.score])
    return rows


def store_contents(store):
    items = [
        [*item, store.content(shelf, item.key).decode()]
        for shelf in Shelf
        for item in store.items(shelf)
    ]
    contents = {
        "history": list(store.history(Query())),
        "marks": store.marks_after(0)[0],
        "items": items,
    }
    return json.loads(json.dumps(contents))
