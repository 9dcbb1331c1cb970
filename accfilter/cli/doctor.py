"""`accfilter doctor`"""

import asyncio
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from accfilter.cli import options, output

if TYPE_CHECKING:
    from accfilter.config.settings import Settings


@click.command("doctor")
@options.site
def command(config: Path | None, **flags: Any) -> None:
    """Check the model, the daemon, Postfix's settings and DNS, and say how to mend each fault."""
    sys.exit(1 if asyncio.run(_has_faults(options.settings_from(config, **flags))) else 0)


async def _has_faults(settings: "Settings") -> bool:
    from accfilter.setup.doctor import examine

    levels = set()
    async for finding in examine(settings):
        levels.add(finding.level)
        output.say(f"{finding.level:4}  {finding.text}")
        if finding.fix:
            output.say(f"      Fix: {finding.fix}")
    return "FAIL" in levels
