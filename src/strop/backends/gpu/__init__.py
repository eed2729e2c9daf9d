"""The `gpu` backend: OpenCL C written for each model's shapes. pyopencl is imported when a device is first needed."""

from strop.backends.gpu.backend import GpuBackend
from strop.backends.gpu.devices import Device, list_devices
from strop.backends.gpu.record import MALI_LIKE, DeviceRecord
from strop.backends.gpu.tuning import tune

__all__ = ["MALI_LIKE", "Device", "DeviceRecord", "GpuBackend", "list_devices", "tune"]
