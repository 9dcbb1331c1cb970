"""A personal model: one user's overlay, in a small file of its own."""

from pathlib import Path
from urllib.parse import quote

from accfilter.cascade import container, parts
from accfilter.cascade.overlay import Overlay
from accfilter.errors import ModelError
from accfilter.features import FEATURE_VERSION
from accfilter.files import write_atomically


def file_for(user: str, folder: Path) -> Path:
    return folder / f"{quote(user, safe='@+')}.model"


def save(user: str, overlay: Overlay, path: Path) -> None:
    arrays: parts.Arrays = {}
    facts = {
        "feature_version": FEATURE_VERSION,
        "user": user,
        "overlay": parts.packed_overlay(overlay, arrays),
    }
    write_atomically(path, container.pack(facts, arrays))


def load(path: Path) -> tuple[str, Overlay]:
    facts, arrays, _ = container.unpack(container.read(path), str(path))
    if "user" not in facts:
        raise ModelError(f"{path} is not a personal model; 'accfilter adapt --user' makes those")
    with container.checking(str(path), facts, FEATURE_VERSION):
        return str(facts["user"]), parts.unpacked_overlay(facts["overlay"], arrays)


def load_all(folder: Path) -> tuple[dict[str, Overlay], list[str]]:
    """Return the folder's models by user, and what is wrong with the rest, who get the site's."""
    overlays, faults = {}, []
    try:
        paths = sorted(path for path in folder.iterdir() if path.suffix == ".model")
    except (FileNotFoundError, NotADirectoryError):
        return {}, []
    except OSError as error:
        return {}, [f"cannot read the personal models in {folder}: {error.strerror}"]
    for path in paths:
        try:
            user, overlays[user] = load(path)
        except ModelError as error:
            faults.append(str(error))
    return overlays, faults
