"""What the daemon does with its store besides recording: it takes in corrections and models."""

import contextlib
from collections.abc import Callable

from accfilter import dropbox
from accfilter.daemon.hub import Hub
from accfilter.engine.events import Incident
from accfilter.errors import AccfilterError, MailboxError, StoreError
from accfilter.networks import NetworkSet
from accfilter.store import models
from accfilter.store.contract import Store
from accfilter.store.corrections import correct

_CORRECTIONS_A_ROUND = 50


class Chores:
    """Called on the keeper's thread."""

    def __init__(self, hub: Hub, ask_for_reload: Callable[[], None]) -> None:
        self._hub = hub
        self._ask_for_reload = ask_for_reload

    def __call__(self, store: Store) -> None:
        for chore, kind in (
            (self._take_corrections, Incident.BAD_CORRECTION),
            (self._take_model, Incident.STORE_FAILED),
        ):
            try:
                chore(store)
            except StoreError:
                raise
            except (AccfilterError, OSError) as error:
                self._hub.from_thread(self._hub.incident, kind, str(error))

    def _take_corrections(self, store: Store) -> None:
        edition = self._hub.edition
        folder = edition.settings.learning.spool
        for path in dropbox.waiting(folder)[:_CORRECTIONS_A_ROUND] if folder else ():
            trusted = NetworkSet([*edition.model.trusted.networks, *edition.settings.trusted])
            try:
                label, user, message = dropbox.read(path)
                correct(store, message, label, user, trusted)
            except MailboxError as error:
                with contextlib.suppress(FileNotFoundError):
                    aside = path.rename(path.with_suffix(".bad"))
                    raise MailboxError(f"{aside}: {error}") from None
            else:
                path.unlink(missing_ok=True)
                self._hub.from_thread(self._hub.metrics.add, "corrections_total", label)

    def _take_model(self, store: Store) -> None:
        edition = self._hub.edition
        if models.fetch_promoted(store, edition.settings.model, edition.model.identity):
            self._hub.from_thread(self._ask_for_reload)
