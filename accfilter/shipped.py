"""Files that live outside the package in a checkout, and inside it once it is installed."""

from pathlib import Path


def shipped(relative: str) -> Path:
    package = Path(__file__).parent
    installed = package / "_shipped" / relative
    return installed if installed.exists() else package.parent / relative
