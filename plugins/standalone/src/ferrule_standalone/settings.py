"""What the user has chosen for one build, and the names that follow from it."""

from __future__ import annotations

from dataclasses import dataclass

from ferrule_standalone.systems import Cpu, System


@dataclass(frozen=True)
class BuildSettings:
    name: str
    system: System
    cpus: tuple[Cpu, ...]
    static: bool
    ort_api: bool

    @property
    def weights_file(self) -> str:
        return f"{self.name}.weights"

    @property
    def library_file(self) -> str:
        return self.system.library_file(self.name, static=self.static)

    def symbol(self, role: str) -> str:
        return f"ferrule_{role}_{self.name}"
