"""Finding the config file, and reading its YAML as people save it. Nothing is validated here."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from accfilter.common.errors import ConfigError

SYSTEM_FILE = Path("/etc/accfilter/accfilter.yaml")
_MAX_DEPTH = 14
# Text pasted from a web page or a word processor has spaces that YAML takes for letters.
_SPACES = r" \xa0\u2000-\u200a\u202f\u3000"
_SEPARATOR = re.compile(
    rf"(?<![^\r\n])[{_SPACES}]++(?![\t])|(?<=[:,\[{{-])[\t{_SPACES}]++"
    rf"|(?<![\t{_SPACES}])[\t{_SPACES}]++(?=[#\r\n\]}}]|\Z)"
)
_INVISIBLE = re.compile(r"[\u200b\u200e\u200f\u2060\ufeff]")
_CURLY_QUOTES = tuple("\u2018\u2019\u201a\u201c\u201d\u201e\xab\xbb")
# Under these, a key is a name of the writer's, whose dots are its own.
_HOLD_NAMES = ("profiles", "users", "header", "priors", "weights")
_PROFILE_AND_SETTING = re.compile(
    r"(.+)\.(mode|required_score|(?:allow|deny)\.(?:networks|senders|domains|files))"
)
_FREE_TEXT = {"subject", "header", "text", "attachment", "subject_tag"}
_HINTS = {
    "'\\t'": "that is a tab; indent with spaces",
    "'`'": "remove the backticks that came with the pasted text",
}

Key = tuple[str | int, ...]


def variable_for(name: str) -> str:
    return "ACCFILTER_" + name.replace(".", "_").upper()


def user_file() -> Path:
    home = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
    return Path(home, "accfilter", "accfilter.yaml")


def find_file(named: Path | None) -> Path | None:
    if named is None and (from_environment := os.environ.get("ACCFILTER_CONFIG")):
        return Path(from_environment)
    return named or next(filter(os.path.exists, (user_file(), SYSTEM_FILE)), None)


def default_state_dir() -> Path:
    home = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    return Path(home, "accfilter")


def store_place(file: Path | None, state_dir: str | None) -> tuple[Path, bool]:
    """Return the state directory, and whether the store is in it, for a command that needs no more.

    Validating all the settings would take longer than all the rest of such a command.
    """
    tree = read_file(file, {}) if file else {}
    store = tree.get("store") or {}
    is_local = isinstance(store, dict) and "url" not in store
    is_local &= not os.environ.get(variable_for("store.url"))
    if named := state_dir or os.environ.get(variable_for("state_dir")):
        return Path(os.path.expanduser(named)), is_local
    if file and (written := tree.get("state_dir")):
        return file.absolute().parent / os.path.expanduser(str(written)), is_local
    return default_state_dir(), is_local


def read_file(file: Path, origins: dict[Key, str]) -> dict[str, Any]:
    try:
        return read_tree(file.read_bytes(), str(file), origins)
    except OSError as error:
        raise ConfigError(f"cannot read the config file {file}: {error.strerror}") from None


def read_tree(text: bytes, file: str, origins: dict[Key, str] | None = None) -> dict[str, Any]:
    """Return a config's dicts, lists and strings, not yet validated."""
    tree = parse(text, file, {} if origins is None else origins)
    if tree is not None and not isinstance(tree, dict):
        raise ConfigError(f"{file}: expected lines of 'key: value', such as 'mode: observe'")
    return tree or {}


def parse(source: bytes | str, name: str, origins: dict[Key, str]) -> Any:
    try:
        text = yaml.reader.Reader(source).prefix(len(source)).strip("\0\ufeff")
        text = _SEPARATOR.sub(lambda found: " " * len(found[0]), text)
        _refuse_stray_characters(text, name)
        documents = [
            tree
            for node in yaml.compose_all(text, yaml.SafeLoader)
            if (tree := _plain(node, (), name, origins)) is not None
        ]
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark
        hint = next(
            (hint for shown, hint in _HINTS.items() if shown in str(error.problem)),
            "check the indentation, and quote values that start with [, * or @",
        )
        where = f"{name}, line {mark.line + 1}" if mark else name
        raise ConfigError(f"{where}: not valid YAML ({error.problem}); {hint}") from None
    except (yaml.YAMLError, RecursionError, ValueError, OverflowError) as error:
        cause = str(error).partition("\n")[0]
        raise ConfigError(f"{name}: not YAML text ({cause}); save it as UTF-8") from None
    if len(documents) > 1:
        raise ConfigError(f"{name}: holds several YAML documents; remove the '---' between them")
    return documents[0] if documents else None


def _refuse_stray_characters(text: str, name: str) -> None:
    """YAML would make them part of a value, which would then be wrong without a word."""
    for token in yaml.scan(text, yaml.SafeLoader):
        if not isinstance(token, yaml.ScalarToken):
            continue
        start: Any = token.start_mark
        where = _line(name, start)
        starts_line = not text[start.index - start.column : start.index].strip()
        if token.plain and starts_line and re.match(r"-(?![\d.]+$)", token.value):
            raise ConfigError(f"{where}: put a space after the '-' that starts an item")
        if token.plain and token.value.startswith(_CURLY_QUOTES):
            raise ConfigError(f'{where}: {token.value[0]} is a curly quote; use " or none')
        if found := _INVISIBLE.search(token.value):
            raise ConfigError(
                f"{where}: holds an invisible character (U+{ord(found[0]):04X}); type the line again"
            )


def _line(name: str, mark: Any) -> str:
    return f"{name}, line {mark.line + 1}"


def _plain(node: yaml.Node, key: Key, name: str, origins: dict[Key, str]) -> Any:
    """Turn nodes into dicts, lists and strings, since YAML would make `no` false and `0660` 432."""
    if len(key) > _MAX_DEPTH:
        raise ConfigError(f"{_line(name, node.start_mark)}: nested too deeply")
    if not _FREE_TEXT.isdisjoint(key):
        _refuse_unquoted_text(node, key, name)
    if isinstance(node, yaml.ScalarNode):
        return None if node.tag.endswith(":null") else node.value.strip()
    is_mapping = isinstance(node, yaml.MappingNode)
    children: dict[Any, Any] = {}
    for index, child in enumerate(node.value):
        label_node, value_node = child if is_mapping else (child, child)
        where = _line(name, label_node.start_mark)
        path = _path(key, str(label_node.value)) if is_mapping else (index,)
        value = _plain(value_node, key + path, name, origins)
        for length in range(len(path), 0, -1):
            origins.setdefault(key + path[:length], where)
            value = {path[length - 1]: value}
        if clash := _merge(children, value):
            raise ConfigError(f"{where}: {clash[-1]!r} is already set at {origins[key + clash]}")
    if is_mapping:
        return children
    return [value for value in children.values() if value is not None]


def _path(parent: Key, label: str) -> Key:
    """Return the keys that a dotted one, such as `learning.spool`, stands for."""
    section = parent[-1] if parent else None
    if section == "profiles" and (found := _PROFILE_AND_SETTING.fullmatch(label)):
        return (found[1], *found[2].split("."))
    first, _, rest = label.partition(".")
    if section in _HOLD_NAMES or not rest:
        return (label,)
    return (first, *_path((*parent, first), rest))


def set_in(tree: dict[str, Any], key: Sequence[str], value: object) -> None:
    for section in key[:-1]:
        if not isinstance(tree.get(section), dict):
            tree[section] = {}
        tree = tree[section]
    tree[key[-1]] = value


def _merge(tree: dict[Any, Any], more: dict[Any, Any]) -> Key:
    """Add to a tree. Return the key of a value that both have, if there is one."""
    for label, value in more.items():
        if tree.get(label) is None:
            tree[label] = value
        elif isinstance(tree[label], dict) and isinstance(value, dict | None):
            if clash := _merge(tree[label], value or {}):
                return (label, *clash)
        else:
            return (label,)
    return ()


def _refuse_unquoted_text(node: Any, key: Key, name: str) -> None:
    """YAML would read `Order #1234` as `Order`, and `[SPAM]` as a list."""
    where, end = _line(name, node.start_mark), node.end_mark
    if isinstance(node, yaml.ScalarNode):
        if not node.style and re.match(r" +#\S", end.buffer[end.pointer : end.pointer + 80]):
            raise ConfigError(
                f"{where}: YAML drops the text from '#'; put the value in quotes, "
                "or a space after the '#' of a comment"
            )
    elif isinstance(node, yaml.SequenceNode) and node.flow_style and len(node.value) == 1:
        [item] = node.value
        is_word = isinstance(item, yaml.ScalarNode) and not item.style
        if is_word and not {"attachment", "subject_tag"} & {*key}:
            raise ConfigError(
                f'{where}: YAML reads [{item.value}] as a list; write "[{item.value}]*" in quotes, '
                "or leave the brackets out"
            )
