"""Selects the device of the GPU backends: a real GPU if there is one, and otherwise Mesa's software Vulkan."""

import ctypes
import os
import struct
import subprocess
import sys
from functools import cache

from nndvs.backends.base import Requirement
from nndvs.backends.installation import get_component_directory, is_installed, require_setup
from nndvs.backends.worker import WorkerBackend, get_module_arguments

_HARDWARE_DEVICE_TYPES = (1, 2, 3)  # VkPhysicalDeviceType: integrated, discrete and virtual GPU
_DEVICE_TYPE_OFFSET = 16  # in VkPhysicalDeviceProperties
_MAX_DEVICE_COUNT = 32


class GpuBackend(WorkerBackend):
    """A backend that runs on WebGPU, which uses Vulkan on Linux."""

    def is_emulated(self) -> bool:
        return not has_hardware_gpu()

    def find_missing(self) -> list[Requirement]:
        if is_installed("vulkan") or has_hardware_gpu():
            return []
        return [require_setup("a GPU with a Vulkan driver, or software Vulkan")]

    def get_environment(self) -> dict[str, str]:
        if has_hardware_gpu():
            return {}
        prefix = get_component_directory("vulkan")
        drivers = os.pathsep.join(map(str, prefix.glob("share/vulkan/icd.d/lvp_icd*.json")))
        # The prefix also has the Vulkan loader, and the C++ runtime that the driver needs.
        library_directories = [str(prefix / "lib"), *filter(None, [os.environ.get("LD_LIBRARY_PATH")])]
        return {"VK_DRIVER_FILES": drivers, "LD_LIBRARY_PATH": os.pathsep.join(library_directories)}


@cache
def has_hardware_gpu() -> bool:
    """Return whether WebGPU has a real GPU here. On Linux a child process asks Vulkan, since drivers log and crash."""
    if sys.platform != "linux":
        return True
    probe = subprocess.run([sys.executable, *get_module_arguments(__name__)], capture_output=True, check=False)
    return probe.returncode == 0


def _list_device_types() -> list[int]:
    loader = ctypes.CDLL("libvulkan.so.1")
    instance = ctypes.c_void_p()
    create_info = struct.pack("i60x", 1)  # VkInstanceCreateInfo, with only sType set
    if loader.vkCreateInstance(create_info, None, ctypes.byref(instance)) != 0:
        return []
    device_count = ctypes.c_uint32(_MAX_DEVICE_COUNT)
    devices = (ctypes.c_void_p * _MAX_DEVICE_COUNT)()
    if loader.vkEnumeratePhysicalDevices(instance, ctypes.byref(device_count), devices) < 0:
        return []
    device_types = []
    for device in devices[: device_count.value]:
        properties = ctypes.create_string_buffer(4096)
        loader.vkGetPhysicalDeviceProperties(ctypes.c_void_p(device), properties)
        device_types.append(struct.unpack_from("i", properties, _DEVICE_TYPE_OFFSET)[0])
    return device_types


if __name__ == "__main__":
    sys.exit(0 if set(_list_device_types()) & set(_HARDWARE_DEVICE_TYPES) else 1)
