"""Writing the config for `init`, without losing what the postmaster has written there."""

import contextlib
import itertools
import json
import os
import re
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path

import yaml

from accfilter.common.errors import AccfilterError
from accfilter.common.files import write_atomically
from accfilter.config.file import read_tree, set_in

_MARK = "  # Added by 'accfilter init' for Dovecot."


def write_new(config: Path, text: str, state_dir: Path) -> Path | None:
    """Return where the config that was there is kept."""
    kept = None
    if config.exists():
        copies = (config.with_name(f"{config.name}.{number}") for number in itertools.count(1))
        kept = next(itertools.filterfalse(os.path.lexists, copies))
        write_atomically(kept, config.read_bytes(), 0o600)
    write_atomically(config, text.encode())
    # Passwords and keys will be added to it, and the daemon's user must still read it.
    if os.geteuid() == 0:
        shutil.chown(config, group=state_dir.stat().st_gid)
    config.chmod(0o640)
    return kept


def with_values(config: Path, values: Mapping[str, str | list[str]]) -> bytes:
    """Return the config with these keys, such as `store.url`, set, and the rest of its text as it is."""
    data = config.read_bytes()
    wanted = read_tree(data, str(config))
    for key, value in values.items():
        set_in(wanted, key.split("."), value)
    try:
        text = data.decode()
        for key, value in values.items():
            text = _with_value(text, key, value if key == "mode" else json.dumps(value))
        if read_tree(text.encode(), str(config)) == wanted:
            return text.encode()
    except (UnicodeError, yaml.YAMLError, AccfilterError):
        pass
    lines = ", ".join(f"'{key}: {json.dumps(value)}'" for key, value in values.items())
    raise AccfilterError(f"cannot edit {config} safely; set {lines} there, and run this again")


def with_marked_lines(config: Path, values: Mapping[str, str | list[str]]) -> bytes:
    """Return the config with a line for each new key, such as `learning.spool`."""
    lines = [f"{key}: {json.dumps(value)}" for key, value in values.items()]
    with contextlib.suppress(UnicodeError, yaml.YAMLError, AccfilterError):
        text = config.read_bytes().decode()
        top = yaml.compose(text, yaml.SafeLoader)
        is_flow = isinstance(top, yaml.MappingNode) and bool(top.flow_style)
        place = top.start_mark.index + 1 if top and is_flow else len(text.rstrip("\r\n"))
        added = "".join(f"\n{line}{',' * is_flow}{_MARK}" for line in lines) + "\n" * is_flow
        data = (text[:place] + added + text[place:]).encode()
        read_tree(data, str(config))
        return data
    raise AccfilterError(
        f"cannot edit {config} safely; set {', '.join(map(repr, lines))} there, and run this again"
    )


def without_marked_lines(config: Path) -> bytes | None:
    """Return None if it has none."""
    data, count = re.subn(rb"\n.*" + re.escape(_MARK.encode()), b"", config.read_bytes())
    return data if count else None


def _written_keys(
    node: yaml.Node | None, prefix: str = ""
) -> Iterator[tuple[str, yaml.Node, yaml.Node]]:
    """Yield each key's dotted name, with its node and its value's."""
    for label, value in node.value if isinstance(node, yaml.MappingNode) else ():
        yield f"{prefix}{label.value}", label, value
        yield from _written_keys(value, f"{prefix}{label.value}.")


def _with_value(text: str, key: str, value: object) -> str:
    top = yaml.compose(text, yaml.SafeLoader)
    for name, label, old in _written_keys(top):
        if name == key:
            # A list of `- ` lines ends only at the next key, after that key's comments.
            is_block = isinstance(old, yaml.SequenceNode) and not old.flow_style
            end = (old.value[-1] if is_block else old).end_mark.index
            # The value is now the postmaster's, so `init --undo` must not take it for ours.
            rest = re.sub(rf"\A(,?){re.escape(_MARK)}", r"\1", text[end:])
            return f"{text[: label.end_mark.index]}: {value}{rest}"
    if isinstance(top, yaml.MappingNode) and top.flow_style:
        start = top.start_mark.index + 1
        return f"{text[:start]}{key}: {value}, {text[start:]}"
    return f"{text.rstrip()}\n{key}: {value}\n".lstrip("\n")
