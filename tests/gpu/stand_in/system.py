"""The calls that go to the driver's own libraries through ctypes."""


class DriverLibrary:
    def __init__(self, runtime):
        self._runtime = runtime

    def cuInit(self, flags):
        self._runtime.is_started = True
        return 0

    def cuDeviceGet(self, device, ordinal):
        device._obj.value = ordinal
        return 0

    def cuDevicePrimaryCtxRetain(self, pctx, dev):
        self._runtime.contexts.add(dev.value)
        pctx._obj.value = dev.value + 1
        return 0


class Nvml:
    def nvmlInit_v2(self):
        return 0

    def nvmlShutdown(self):
        return 0

    def nvmlDeviceGetHandleByIndex_v2(self, index, device):
        device._obj.value = index + 1
        return 0 if index < 2 else 2

    def nvmlDeviceGetUUID(self, device, uuid, length):
        uuid.value = b"GPU-%d00f" % device.value
        return 0

    def nvmlDeviceGetName(self, device, name, length):
        name.value = b"Stand-in %d" % (device.value - 1)
        return 0
