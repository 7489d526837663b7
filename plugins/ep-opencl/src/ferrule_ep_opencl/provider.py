"""The OpenCL provider."""

from __future__ import annotations

from dataclasses import replace

from ferrule.errors import InvalidArgument
from ferrule.graph import Graph
from ferrule.providers import Executable, ProviderSettings
from ferrule.toolkit import cache
from ferrule_ep_opencl.device import GroupsTooLarge, OpenClDevice
from ferrule_ep_opencl.dialect import target_of
from ferrule_ep_opencl.discovery import choose
from ferrule_simt import SMALLEST_GROUP, SimtCompiler, SimtProvider


class OpenClProvider(SimtProvider):
    def __init__(self, settings: ProviderSettings) -> None:
        options = settings.options
        if options["max_group_size"] < SMALLEST_GROUP:
            raise InvalidArgument(
                f"max_group_size is {options['max_group_size']}, but must be {SMALLEST_GROUP} or more"
            )
        context = choose(options["device_id"], options["device"])
        target = target_of(context.device, options["max_group_size"])
        device = OpenClDevice(context, target, cache.cache_folder("opencl", options["cache_dir"]))
        super().__init__(settings, device, SimtCompiler(target, fuse=settings.optimization_level >= 2, refines=True))

    def compile(self, graph: Graph) -> Executable:
        while True:
            try:
                return super().compile(graph)
            except GroupsTooLarge as error:
                if error.largest < SMALLEST_GROUP:
                    raise
                target = replace(self._compiler.target, group_size=1 << (error.largest.bit_length() - 1))
                self._compiler = replace(self._compiler, target=target)
