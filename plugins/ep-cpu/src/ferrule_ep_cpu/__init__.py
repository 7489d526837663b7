"""The CPU execution provider."""

from ferrule.providers import Provider, hookimpl


@hookimpl
def ferrule_provider() -> type[Provider]:
    from ferrule_ep_cpu.provider import CpuProvider

    return CpuProvider
