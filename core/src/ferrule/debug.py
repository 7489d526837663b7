"""Debugging switches, read from the environment.

FERRULE_DEBUG lists, with commas, what to print to standard error: `graph` (after each pass), `loops`,
`module`, `ir`, `asm`. `verify` checks each pass's graph and each module, and
 `poison` fills fresh buffers with NaN between sentinels.
FERRULE_MAX_REWRITES stops each graph's optimizer after that many rewrites, to bisect a wrong answer.
"""

from __future__ import annotations

import os
import sys

from ferrule.terminal import printable

__all__ = ["enabled", "show"]


def enabled(topic: str) -> bool:
    return topic in os.environ.get("FERRULE_DEBUG", "").split(",")


def show(topic: str, title: str, subject: object) -> None:
    if enabled(topic):
        print(printable(f"--- {title}\n{subject}", keep="\n\t"), file=sys.stderr)


def watches_compiler() -> bool:
    """Whether a switch is on that a stored plan would get past."""
    return any(map(enabled, ("graph", "loops", "module", "ir", "asm"))) or rewrite_limit() != sys.maxsize


def rewrite_limit() -> int:
    limit = os.environ.get("FERRULE_MAX_REWRITES", "")
    return int(limit) if limit.isdecimal() else sys.maxsize
