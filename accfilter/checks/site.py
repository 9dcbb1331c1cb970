"""The site as checks see it: its model, its settings compiled for look-up, and what it remembers."""

import functools
import weakref
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from accfilter.checks import look_ups
from accfilter.checks.list_index import AddressList, ListRule, Lists, safe_delimiters
from accfilter.common.networks import NetworkSet
from accfilter.config.lists import SenderLists
from accfilter.config.rules import for_our_mail
from accfilter.config.settings import DEFAULT_REQUIRED_SCORE, Settings
from accfilter.config.values import Mode
from accfilter.message.envelope import domain_of
from accfilter.message.message import Message
from accfilter.model.cascade import Model, Overlay
from accfilter.model.traits.standing import standing
from accfilter.state.marks import Marks
from accfilter.state.memory import names
from accfilter.state.memory.choices import UserChoices
from accfilter.state.memory.index import MemoryIndex
from accfilter.state.memory.users import SITE_CODE, Users


class Recipient(NamedTuple):
    """What holds for one recipient, each from the most specific profile that has it."""

    address: str
    """Empty for `Site.anyone`."""
    mode: Mode
    shift: float
    """How far `required_score` is above the model's threshold."""
    codes: Sequence[bytes]
    """Whose word in the memory acts on this recipient's mail."""
    lists: tuple[Lists, ...]
    """The postmaster's: each profile's, the most specific first, and last the site's."""
    chosen_lists: Lists | None = None
    """The user's, from the console."""

    def layers(self, by_user: bool = True) -> tuple[Lists, ...]:
        """Return the lists in the order in which they are asked."""
        return (self.chosen_lists, *self.lists) if self.chosen_lists and by_user else self.lists

    @property
    def allows_senders(self) -> bool:
        return any(lists.allows_senders for lists in self.layers())

    def allowing(self, sender: str, by_user: bool = True) -> ListRule | None:
        """Return the entry that allows a sender's address, unless a closer list denies it."""
        rule = next(
            filter(None, (lists.for_sender(sender) for lists in self.layers(by_user))), None
        )
        return rule if rule and rule.allows else None


def only_observes(settings: Settings, model: Model) -> bool:
    """A starter without traits knows nothing of today's mail, so it may not tag."""
    return model.is_starter and not (settings.allow_starter or model.traits)


def mode_of(settings: Settings, model: Model) -> Mode:
    is_held_back = settings.mode.acts and only_observes(settings, model)
    return Mode.OBSERVE if is_held_back else settings.mode


class Site:
    def __init__(
        self,
        model: Model,
        settings: Settings,
        memory: MemoryIndex,
        marks: Marks,
        personal: Mapping[str, Overlay],
    ) -> None:
        settings = self.settings = memory.choices.with_site_lists(settings)
        self.model, self.memory, self.marks, self.personal = model, memory, marks, personal
        delimiters = self.delimiters = settings.recipient_delimiter
        self.users = Users.of(settings)
        self.personal_users = AddressList(personal, delimiters)
        self.domains = frozenset(settings.own_domains)
        self.names = frozenset(settings.own_names)
        self.name_keys = frozenset(key for name in self.names for key in names.keys_of(name))
        self.networks = NetworkSet(settings.own_networks)
        self.trusted = NetworkSet([*model.trusted.networks, *settings.trusted])
        self.inside = NetworkSet([*self.trusted.networks, *self.networks.networks])
        self.traps = AddressList(settings.traps, safe_delimiters(delimiters))
        self.lists = Lists("", settings.allow, settings.deny, delimiters)
        self.rules_for_our_mail = for_our_mail(settings.rules, settings.own_networks)
        self.mode = mode_of(settings, model)
        shift = settings.required_score - DEFAULT_REQUIRED_SCORE
        self.anyone = Recipient("", self.mode, shift, (SITE_CODE,), (self.lists,))
        """Stands for the recipients before they are known, and where they disagree."""

        profiles = settings.profiles
        self._profile_names = AddressList(profiles, delimiters)
        self._profile_lists = {
            name: Lists("profile.", profile.allow, profile.deny)
            for name, profile in profiles.items()
        }
        self._profile_modes = {
            name: profile.mode
            for name, profile in profiles.items()
            if profile.mode and not only_observes(settings, model)
        }
        # With a bound method it would refer to itself, and only a collection could free it.
        read = functools.partial(Site._read_profiles, weakref.proxy(self))
        self._by_profiles = functools.lru_cache(maxsize=4096)(read)
        # Look-ups have few results, so the same ones come again and again.
        weigh = functools.partial(look_ups.points, model, settings.dns)
        self.points_for = functools.lru_cache(maxsize=256)(weigh)
        self.modes = {self.mode, *self._profile_modes.values()}
        self.has_profiles = bool(profiles) or memory.choices.has_users
        self.has_lists = self.has_profiles or self.lists.has_any

        # Every message needs these, and a pydantic setting is several times slower to read.
        self.looks_up = settings.dns.resolver is not None
        self.list_kinds = {dns_list.kind for dns_list in settings.dns.lists.values()}
        self.responses: dict[str, str] = dict(settings.threats)
        self.antivirus = settings.antivirus
        self.remembers = settings.memory.enabled
        self.limits_outgoing = bool(
            settings.outbound.recipients_per_hour or settings.outbound.spam_per_hour is not None
        )
        self.treats_recipients_apart = bool(
            settings.defer_new_senders
            or settings.deny.recipients
            or self.has_profiles
            or settings.rules
        )
        self._always_waits = bool(
            settings.refuse_at == "rcpt"
            or settings.traps
            or self.treats_recipients_apart
            or self.lists.has_addresses
        )

    @property
    def waits_for_recipient(self) -> bool:
        """Whether some sender or recipient could change a refusal of any client."""
        return self._always_waits or self.has_correspondents

    @property
    def has_correspondents(self) -> bool:
        return self.remembers and self.memory.has_correspondents

    def domains_of(self, message: Message) -> frozenset[str]:
        """Return our domains. Those that Postfix took recipients for are ours too."""
        return _our_domains(self.domains, *message.recipients)

    def allowed_client(self, message: Message) -> ListRule | None:
        rule = self.lists.for_client(message.client) if self.has_lists else None
        return rule if rule and rule.allows else None

    def recipient(self, address: str) -> Recipient:
        recipient, users = self._by_profiles(address)
        choices = None
        if self.has_profiles:
            choices = next(filter(None, map(self.memory.choices.of, users)), None)
        if choices is None:
            return recipient
        scores = choices.chosen.get("required_score")
        shift = float(scores[0]) - DEFAULT_REQUIRED_SCORE if scores else recipient.shift
        return recipient._replace(shift=shift, chosen_lists=_compiled(choices))

    def _read_profiles(self, address: str) -> tuple[Recipient, tuple[str, ...]]:
        names, user = list(self._profile_names.matches(address)), self.users.owner_of(address)
        # An alias follows its user's profile, which is more specific than the alias's domain.
        if user in self._profile_names.entries:
            names.insert(sum("@" in name for name in names), user)
        modes = (self._profile_modes[name] for name in names if name in self._profile_modes)
        scores = (self.settings.profiles[name].required_score for name in names)
        score = next((score for score in scores if score is not None), self.settings.required_score)
        recipient = Recipient(
            address,
            next(modes, self.mode),
            score - DEFAULT_REQUIRED_SCORE,
            self.users.codes_for(address),
            (*(self._profile_lists[name] for name in names), self.lists),
        )
        return recipient, tuple(dict.fromkeys((self.users.named(address), user)))


@functools.lru_cache(maxsize=16)
def _our_domains(listed: frozenset[str], *recipients: str) -> frozenset[str]:
    """Fetching a user's mail from a free provider does not make that domain ours."""
    domains = listed.union(map(domain_of, recipients))
    return frozenset(name for name in domains if "." in name and not standing(name).free_mail)


@functools.lru_cache(maxsize=4096)
def _compiled(choices: UserChoices) -> Lists:
    allow, deny = (choices.added_to(SenderLists(), name) for name in ("allow", "deny"))
    return Lists("profile.", allow, deny)
