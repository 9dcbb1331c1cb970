"""Reading settings. Flags override `ACCFILTER_*` variables, which override the YAML file.

Each value remembers where it came from, so that an error can name the line, variable or flag.
"""

import difflib
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic.fields import FieldInfo
from pydantic_core import ErrorDetails

from accfilter.common.errors import ConfigError
from accfilter.config.conditions import Conditions
from accfilter.config.dns import DnsList
from accfilter.config.file import Key, parse, read_file, set_in, variable_for
from accfilter.config.lists import Profile
from accfilter.config.removed import REMOVED
from accfilter.config.rules import Rule
from accfilter.config.settings import Settings
from accfilter.config.values import Section

_OTHER_VARIABLES = ("ACCFILTER_CONFIG", "ACCFILTER_IMAP_PASSWORD")
# Kubernetes sets these in every pod, for each service whose name starts with ours.
_SERVICE_VARIABLE = re.compile(r"_SERVICE_(HOST|PORT)|_PORT(_\d+_|$)")


def fields(kind: type[Section] = Settings, prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
    """Yield every setting under its dotted name."""
    for name, field in kind.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, Section):
            yield from fields(field.annotation, f"{prefix}{name}.")
        else:
            yield prefix + (field.alias or name), field


def load_settings(file: Path | None = None, flags: Mapping[str, Any] | None = None) -> Settings:
    """Validate the three layers. Flags that are None or empty were not given."""
    origins: dict[Key, str] = {}
    tree = read_file(file, origins) if file else {}
    folder = file.absolute().parent if file else Path()
    folders = dict.fromkeys((str(key[-1]) for key in origins), folder)

    def override(name: str, value: Any, origin: str) -> None:
        set_in(tree, key := tuple(name.split(".")), value)
        for stale in [known for known in origins if known[: len(key)] == key]:
            del origins[stale]
        origins[key] = origin
        folders.pop(key[-1], None)

    for name, _ in fields():
        if text := os.environ.get(variable_for(name)):
            is_mapping = text.lstrip().startswith(("{", "[{"))
            value = parse(text, variable_for(name), {}) if is_mapping else text
            override(name, value, variable_for(name))
    for name, value in (flags or {}).items():
        if value is not None and value != ():
            override(name, value, "--" + name.replace("_", "-"))
    problems = list(_stray_variables())
    try:
        settings = validated(tree, origins, folders)
    except ConfigError as error:
        problems.append(str(error))
    if problems:
        raise ConfigError("\n".join(problems))
    return settings


def _stray_variables() -> Iterator[str]:
    """Yield a complaint for each `ACCFILTER_*` variable that nothing would read."""
    known = [*(variable_for(name) for name, _ in fields()), *_OTHER_VARIABLES]
    removed = {variable_for(name): name for name in REMOVED}
    for variable, value in sorted(os.environ.items()):
        if not (value and variable.startswith("ACCFILTER_")) or variable in known:
            continue
        if variable in removed:
            yield f"{variable}: {_removal(removed[variable])}"
        elif not _SERVICE_VARIABLE.search(variable):
            [nearest] = difflib.get_close_matches(variable.upper(), known, 1, cutoff=0)
            yield f"{variable}: unknown variable; the nearest valid one is {nearest}"


def _removal(name: str) -> str:
    return f"{name} is no longer a setting; {REMOVED[name]}"


def validated(
    tree: Mapping[str, Any],
    origins: dict[Key, str] | None = None,
    folders: Mapping[str, Path] | None = None,
) -> Settings:
    try:
        return Settings.model_validate(without_empty(tree), context=folders)
    except ValidationError as error:
        raise ConfigError("\n".join(_explain(e, origins or {}) for e in error.errors())) from None


def without_empty(value: Any, key: Key = ()) -> Any:
    """An empty value means the default. An unknown key stays, to be reported."""
    if not isinstance(value, dict):
        return value
    return {
        name: without_empty(child, (*key, name))
        for name, child in value.items()
        if child is not None or not _is_known((*key, name))
    }


def _is_known(key: Key) -> bool:
    if key[0] == "profiles" and len(key) > 2:
        return _is_known(key[2:])
    dotted = ".".join(map(str, key))
    return any(f"{name}.".startswith(f"{dotted}.") for name, _ in fields())


def _explain(error: ErrorDetails, origins: dict[Key, str]) -> str:
    key = tuple(part for part in error["loc"] if part != "[key]")
    where = next((origins[key[:n]] for n in range(len(key), 0, -1) if key[:n] in origins), None)
    name = ".".join(part for part in key if isinstance(part, str))
    if error["type"] == "extra_forbidden" and name in REMOVED:
        problem = _removal(name)
    elif error["type"] == "extra_forbidden":
        problem = f"unknown key {name!r}; the nearest valid key is {_nearest(name)!r}"
    elif error["type"] == "value_error":
        problem = f"{name}: " * bool(name) + error["msg"].removeprefix("Value error, ")
    elif error["type"] == "too_short":
        problem = f"{name} needs at least {error['ctx']['min_length']} characters"
    elif error["type"] == "missing":
        problem = f"{name} is missing"
    elif error["type"] == "tuple_type" and name == "rules":
        problem = "rules needs a list; start each rule with '- name: '"
    elif error["type"] in ("model_type", "dict_type"):
        problem = f"{name} needs indented lines of 'key: value' under it"
    else:
        expectation = error["msg"].removeprefix("Input ").partition(", unable to")[0]
        is_secret = name.endswith(("token", "secret", "url", "zone"))
        found = "" if is_secret else f", not {error['input']!r:.60}"
        problem = f"{name} {expectation.replace('tuple', 'list')}{found}"
    return f"{where}: {problem}" if where else problem


def _nearest(wrong: str) -> str:
    names = [name for name, _ in fields()]
    for form, kind in (
        (r"dns\.lists\..*\.", DnsList),
        (r"profiles\..*?\.(?=(?:(?:allow|deny)\.)?[^.]*$)", Profile),
        (r"rules\.", Rule),
        (r"rules\.when\.((not|any)\.)*", Conditions),
    ):
        if prefix := re.match(form, wrong):
            names = [name for name, _ in fields(kind, prefix[0])]
    names += sorted({name.partition(".")[0] for name in names if "." in name})

    def likeness(name: str) -> float:
        whole = difflib.SequenceMatcher(None, wrong.lower(), name).ratio()
        is_misplaced = name.rpartition(".")[2] == wrong.rpartition(".")[2]
        return whole + 0.3 * is_misplaced

    return max(names, key=likeness)
