"""What this machine's processor can do."""

import ctypes
import functools
import platform
import sys

_AT_HWCAP, _AT_HWCAP2 = 16, 26
# LLVM's name: Linux's capability word and bit, and the macOS setting.
ARM_FEATURES = {
    "fullfp16": (_AT_HWCAP, 10, b"hw.optional.arm.FEAT_FP16"),
    "dotprod": (_AT_HWCAP, 20, b"hw.optional.arm.FEAT_DotProd"),
    "i8mm": (_AT_HWCAP2, 13, b"hw.optional.arm.FEAT_I8MM"),
}


def host_architecture() -> str:
    machine = platform.machine().lower()
    return {"amd64": "x86_64", "arm64": "aarch64"}.get(machine, machine)


def _arm_has(word: int, bit: int, setting: bytes) -> bool:
    libc = ctypes.CDLL(None)
    if sys.platform == "darwin":
        value = ctypes.c_int(0)
        libc.sysctlbyname(setting, ctypes.byref(value), ctypes.byref(ctypes.c_size_t(4)), None, ctypes.c_size_t(0))
        return bool(value.value)
    return bool(libc.getauxval(ctypes.c_ulong(word)) >> bit & 1)


@functools.cache
def host_features() -> frozenset[str]:
    """By LLVM's names."""
    if host_architecture() == "aarch64":  # LLVM's own list omits dotprod, so the operating system is asked.
        return frozenset({"neon", *(name for name, where in ARM_FEATURES.items() if _arm_has(*where))})
    if host_architecture() != "x86_64":
        return frozenset()
    import llvmlite.binding as llvm

    return frozenset(name for name, present in llvm.get_host_cpu_features().items() if present)
