"""A local copy of the pardons in a shared store, for a daemon that starts while the store is down."""

import contextlib
import json
from pathlib import Path

from accfilter.errors import AccfilterError
from accfilter.features.senders import PARDON
from accfilter.files import make_folder, write_atomically
from accfilter.store.contract import Mark


class SpareMarks:
    def __init__(self, state_dir: Path) -> None:
        self._path = state_dir / "pardons.json"
        self.pardons: dict[str, float] = {}
        with contextlib.suppress(OSError, ValueError, TypeError, AttributeError):
            self.pardons = {
                key: float(when) for key, when in json.loads(self._path.read_bytes()).items()
            }

    def update(self, marks: list[Mark]) -> None:
        news = {
            key: when
            for key, when in marks
            if key.startswith(PARDON) and self.pardons.get(key) != when
        }
        if news:
            self.pardons.update(news)
            with contextlib.suppress(
                AccfilterError
            ):  # A host with no disk of its own does without.
                make_folder(self._path.parent)
                write_atomically(self._path, json.dumps(self.pardons).encode(), 0o600)
