"""What engines have declined, by the user's nodes, so that it outlasts the passes."""

from __future__ import annotations

from dataclasses import dataclass, field

from ferrule.graph import Node
from ferrule.providers.selection import OpenProvider


@dataclass
class Outcome:
    reasons: dict[str, dict[str, str]] = field(default_factory=dict)  # By the user's node, and then by engine.
    failures: list[str] = field(default_factory=list)

    def note(self, entry: OpenProvider, node: Node, reason: str) -> None:
        for name in node.origins or (node.name,):
            self.reasons.setdefault(name, {}).setdefault(entry.name, reason)

    def refusals(self, node: Node) -> tuple[tuple[str, str], ...]:
        found = (self.reasons.get(name, {}) for name in node.origins or (node.name,))
        return tuple({engine: reason for reasons in found for engine, reason in reasons.items()}.items())
