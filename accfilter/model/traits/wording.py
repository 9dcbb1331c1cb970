"""Traits of the text that a reader sees: the marks of a scam, and those of a firm's own notices.

Symbols and numbers come first. Where words are needed, a language that is not listed gives no trait.
"""

import functools
import re
import string

from accfilter.common.patterns import compile_possessive
from accfilter.model.features.text import plain, sample
from accfilter.model.traits.links import Host

_HEAD_CHARACTERS = 1200
_TAIL_CHARACTERS = 600
_WORDS = {
    "account": "account mailbox password subscription payment storage wallet membership konto "
    "passwort postfach zahlung compte abonnement paiement cuenta contraseña suscripción conta senha "
    "wachtwoord hesabınız аккаунт пароль",
    "threat": "suspended suspension deactivated deactivation blocked locked restricted expired "
    "terminated deleted disabled gesperrt sperrung deaktiviert abgelaufen suspendu bloqué expiré "
    "désactivé suspendida bloqueada caducado suspensa bloqueio sospeso bloccato scaduto geblokkeerd "
    "verlopen zablokowane askıya заблокирован заблокирована",
    "prize": "congratulations congrats winner prize reward giveaway jackpot glückwunsch gewinner "
    "gewonnen félicitations gagnant gagné felicidades ganador premio parabéns prêmio congratulazioni "
    "vinto gefeliciteerd wygrałeś tebrikler поздравляем выигрыш",
    "claim": "claim selected chosen survey spins ausgewählt umfrage sélectionné réclamer sondage "
    "seleccionado reclamar encuesta selecionado resgatar selezionato geselecteerd odbierz получите",
    "million": "million millions millionen millones milhões milioni miljoen миллионов",
    "windfall": "beneficiary inheritance deceased kin lottery donation compensation consignment "
    "barrister fund funds erbschaft spende héritage bénéficiaire herencia donación herança doação eredità "
    "наследство",
    "brand": "paypal norton mcafee geek lifelock coinbase bitcoin btc amazon apple microsoft ebay "
    "venmo zelle webroot",
    "code": "code otp passcode pin bestätigungscode sicherheitscode código codice kod kode koodi "
    "verificatiecode kodu код",
    "card": "card visa mastercard amex",
    "ignore": "ignore disregard ignorieren ignorer ignorez ignora ignorar ignorare negeren zignoruj "
    "проигнорируйте игнорируйте",
    "company": "vat ust ustid hrb hra mwst uid tva siret siren rcs iva nif cif cnpj kvk btw nip krs "
    "regon abn acn gst gstin hst ein cvr org company charity ičo dič инн огрн",
    "legal": "copyright privacy datenschutz impressum datenschutzerklärung confidentialité "
    "privacidad privacidade privacybeleid prywatności gizlilik конфиденциальности",
}
_TOPICS = {word.encode(): topic for topic, words in _WORDS.items() for word in words.split()}
_COINS = frozenset([b"btc", b"bitcoin", b"bitcoins", b"usdt", b"eth", b"wallet"])
_KEYWORDS = _COINS.union(_TOPICS)
# These scripts put no spaces between words, or join endings to them.
_UNSPACED_WORDS = {
    "account": "账户 帐户 帳戶 密码 アカウント カード 계정",
    "threat": "冻结 停用 过期 停止 制限 정지",
    "prize": "中奖 中獎 当選 당첨",
    "claim": "领取 領取 受け取 수령",
    "code": "验证码 驗證碼 コード 인증번호",
    "ignore": "忽略 破棄 無視 무시",
    "company": "登録番号 统一社会信用代码 統一編號 사업자등록번호",
    "legal": "隐私 隱私 プライバシー 개인정보",
}
_UNSPACED_TOPICS = {
    word: topic for topic, words in _UNSPACED_WORDS.items() for word in words.split()
}
_UNSPACED = re.compile("|".join(_UNSPACED_TOPICS))
_MARKS_AS_SPACES = bytes.maketrans(string.punctuation.encode(), b" " * len(string.punctuation))
_DIGITS_AS_NINES = bytes.maketrans(b"012345678", b"9" * 9)

# A firm whose name was taken registers `getname.com` or `namehq.com`.
_AFFIX = re.compile(r"^(?:get|try|use|join|the)(?=.{5})|(?<=.{5})(?:hq|app|mail|inc|ltd|gmbh)$")
_DISGUISED_LETTER = re.compile(
    "[a-zA-Z](?:[\u034f\u200b-\u200f\u2060-\u2064\ufeff]++[a-zA-Z]|[\u0370-\u04ff][a-zA-Z])"
    "|[\U0001d400-\U0001d7ff\u24b6-\u24e9]{3}"
)
_CURRENCY = (
    "[$€£¥₹₽₩₺₪₫円元원]|"
    r"usd|eur|gbp|chf|cad|aud|nzd|sek|nok|dkk|pln|czk|huf|brl|inr|kr\b|zł|kč|руб"
)
_HAS_CURRENCY = re.compile(_CURRENCY)
_FRACTION = re.compile(rb"9[.,]999?+(?![.,]?9)")
_PHONE = re.compile(rb"\+ ?9(?:[ ().-]{0,3}9){9}|999[ ).-]{1,3}999[ .-]{1,3}9999")
_WALLET = re.compile(
    r"(?<![\w/=.+-])(?:bc1[ac-hj-np-z02-9]{38,59}|0x[0-9a-fA-F]{40}"
    r"|(?=\w{0,33}[A-Z])(?=\w{0,33}[g-z])[13][a-km-zA-HJ-NP-Z1-9]{32,33})(?![\w/=+@-])"
)
_FREE_ADDRESS = re.compile(
    r"@(?:gmail|yahoo|hotmail|outlook|aol|yandex|proton(?:mail)?|gmx|mail|163|qq)\.[a-z]{2,3}\b"
)
_REFERENCE = re.compile(r"(?<![\w.,$€£-])(?!20\d\d(?:-\d\d-\d\d)?\b)[a-z#-]{0,8}+\d[\d-]{3,30}+")
_CODE = re.compile(rb" (?:999999|99999999|999[ -]999)[ .](?!9)")
_LONG_NUMBER = compile_possessive(rb"9(?:[ ./-]?9){4,}+")
_COMPANY_NUMBER = re.compile(
    rf"(?:\b(?:{'|'.join(_WORDS['company'].split())})(?<!\.org)\b"
    rf"|{_UNSPACED_WORDS['company'].replace(' ', '|')})"
    r"[^\d$€£%]{0,24}+\d(?:[ ./-]?\d){4}(?:[ ./-]?\d|\b)"
)
_CARD = re.compile(r"(?:[*•·]{2} ?|xxx[ -]?|ending (?:in|with) |(?:visa|mastercard) [- ]*)\d{4}\b")
# Post codes of the United States, Britain and Canada, Japan, and then most of Europe after a street.
_POSTAL = re.compile(
    r", ?[a-z]{2},? \d{5}\b| [a-z]{1,2}\d[a-z\d]? \d[a-z][a-z\d]\b|〒 ?\d{3}"
    r"|(?:\d[a-z]? ?[,|·•-]? |, )(?:[a-z]{1,2}-)?(?:\d{5}|(?!20)\d{4}(?: ?[a-z]{2})?) [^\W\d]{3}"
)


# The genres read the same text just before the traits do.
@functools.lru_cache(maxsize=1)
def plain_sample(text: str) -> tuple[str, bool]:
    """Return its start and its end as a reader sees them, and whether that undid any disguise."""
    disguises: list[str] = []
    # Twice as much is taken at first, since invisible characters may be much of it.
    if not text.isascii():
        text = sample(text, 2 * _HEAD_CHARACTERS, _TAIL_CHARACTERS)
    return plain(text, _HEAD_CHARACTERS, _TAIL_CHARACTERS, "", disguises), bool(disguises)


class Wording:
    """A bounded sample of the text, in lower case."""

    def __init__(self, text: str) -> None:
        self._source = text
        self.text, self._may_be_disguised = plain_sample(text)
        self._bytes = self.text.encode("utf-8", "replace")
        self.words = words_of(self._bytes)
        self._keywords = _KEYWORDS.intersection(self.words)
        self._topics = {_TOPICS[word] for word in self._keywords if word in _TOPICS}
        if len(self._bytes) > len(self.text) + 20:
            self._topics.update(map(_UNSPACED_TOPICS.__getitem__, _UNSPACED.findall(self.text)))

    def identity_traits(self, author: Host) -> list[str]:
        """A firm says who it is. A throwaway domain's name is nowhere in its mail but the links."""
        found = []
        if "@" in self.text and (
            f"@{author.domain}" in self.text or f"@{author.name}" in self.text
        ):
            found.append("text_gives_own_contact")
        name = _name_of(author.owner)
        if len(name) < 5:
            mentions = self.words.count(name)
        else:
            mentions = self._bytes.translate(None, b" -&'").count(name)
        if len(name) > 1 and mentions > self.text.count(author.domain):
            found.append("text_names_author")
        return found

    def scam_traits(self, links: int, address: str) -> list[str]:
        """Honest firms use these words too, so ask only if the sender or its links are strange."""
        found = (
            ["text_has_disguised_letters"]
            if self._may_be_disguised and self._is_disguised()
            else []
        )
        topics = self._topics
        if _COINS & self._keywords and _WALLET.search(self._source, 0, 20_000):
            found.append("text_has_crypto_address")
        is_large = "million" in topics or "000,000" in self.text or ".000.000" in self.text
        if is_large and links < 3 and "windfall" in topics:
            found.append("text_offers_a_fortune")
        if links and "account" in topics and "threat" in topics:
            found.append("text_threatens_an_account")
        if "prize" in topics and "claim" in topics:
            found.append("text_offers_a_prize")
        if not links:
            if "brand" in topics and _PHONE.search(self._numbers()) and self._amounts():
                found.append("asks_to_call_about_a_charge")
            if "@" in self.text and self._gives_other_free_address(address):
                found.append("text_gives_free_mail_contact")
        return found

    def notice_traits(self, subject: str, is_identified: bool) -> list[str]:
        """Scams copy these too, so ask only of mail whose links and parts are sound."""
        found, topics, text, numbers = [], self._topics, self.text, self._numbers()
        if b"9.99" in numbers or b"9,99" in numbers:
            amounts = self._amounts()
            if len(amounts) >= 3 or len(amounts) > len(set(amounts)):
                found.append("text_lists_amounts")
        if b"9999" in numbers:
            if any(number.lstrip("#") in text for number in _REFERENCE.findall(subject)[:3]):
                found.append("text_repeats_reference")
            if ("card" in topics or "**" in text or "••" in text) and _CARD.search(text):
                found.append("text_gives_card_digits")
            if is_identified and _POSTAL.search(text, max(len(text) - _TAIL_CHARACTERS, 0)):
                found.append("text_gives_postal_address")
        if "company" in topics and b"999" in numbers and self._gives_company_number():
            found.append("text_gives_company_number")
        is_short = len(text) < _HEAD_CHARACTERS
        if is_short and "code" in topics and _CODE.search(b" %b " % numbers):
            found.append("text_gives_one_time_code")
        if is_identified:
            if is_short and "ignore" in topics:
                found.append("text_says_it_may_be_ignored")
            if "legal" in topics or "©" in text:
                found.append("text_has_legal_footer")
        return found

    def _numbers(self) -> bytes:
        return self._bytes.translate(_DIGITS_AS_NINES)

    def _gives_company_number(self) -> bool:
        """Try only the words in front of long numbers, since the pattern is slow to search for."""
        digits = self.text.encode("ascii", "replace").translate(_DIGITS_AS_NINES)
        return any(
            _COMPANY_NUMBER.search(self.text, max(number.start() - 40, 0), number.end() + 1)
            for number in _LONG_NUMBER.finditer(digits)
        )

    def _amounts(self) -> list[bytes]:
        """Return the numbers that have cents or thousands, and stand by a currency."""
        numbers, found = self._numbers(), []
        for mark in _FRACTION.finditer(numbers):
            start = len(numbers[: mark.start()].rstrip(b"9.,"))
            around = self._bytes[max(start - 6, 0) : mark.end() + 7].decode("utf-8", "ignore")
            if _HAS_CURRENCY.search(around):
                found.append(self._bytes[start : mark.end()])
        return found

    def _is_disguised(self) -> bool:
        """Soft hyphens and one stray letter occur in honest text, so count the changed words."""
        return len(_DISGUISED_LETTER.findall(self._source[:6000])) >= 3

    def _gives_other_free_address(self, address: str) -> bool:
        return any(
            not self.text.endswith(address, 0, found.end())
            for found in _FREE_ADDRESS.finditer(self.text)
        )


@functools.lru_cache(maxsize=512)
def _name_of(label: str) -> bytes:
    return _AFFIX.sub("", label.replace("-", "")).encode()


def words_of(text: bytes) -> list[bytes]:
    return text.translate(_MARKS_AS_SPACES).split()
