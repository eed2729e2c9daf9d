"""Generated code that asks whether the processor has a target's instructions, for libraries that run elsewhere."""

from strop.backends.cpu.emit import Pointer, Var
from strop.backends.cpu.emit.values import INDEX
from strop.backends.cpu.native.routine import Routine, constant_bytes
from strop.backends.cpu.targets import Target
from strop.backends.cpu.targets.host import ARM_FEATURES
from strop.graph import UnsupportedError

_EAX, _EBX, _ECX = 0, 1, 2
# LLVM's name: CPUID's leaf, subleaf, register and bit.
_X86_FEATURES = {
    "xsave": (1, 0, _ECX, 27),  # As enabled by the operating system.
    "fma": (1, 0, _ECX, 12),
    "f16c": (1, 0, _ECX, 29),
    "avx2": (7, 0, _EBX, 5),
    "bmi2": (7, 0, _EBX, 8),
    "avx512f": (7, 0, _EBX, 16),
    "avx512dq": (7, 0, _EBX, 17),
    "avx512bw": (7, 0, _EBX, 30),
    "avx512vl": (7, 0, _EBX, 31),
    "avx512vnni": (7, 0, _ECX, 11),
    "avxvnni": (7, 1, _EAX, 4),
}
_AVX_STATE, _AVX512_STATE = 0x06, 0xE6  # The registers that the operating system must save.

# LLVM has no intrinsic for CPUID, and llvmlite assembles only for its own machine, so this is given as bytes.
_CPUID = bytes.fromhex(
    "53 4989d0 89f8 89f1"  # push rbx; mov r8, rdx; mov eax, edi; mov ecx, esi
    "0fa2"  # cpuid
    "418900 41895808 41894810"  # mov [r8], eax; mov [r8 + 8], ebx; mov [r8 + 16], ecx
    "5b c3"  # pop rbx; ret
)


def _check_x86(r: Routine, target: Target) -> list[str]:
    def cpuid(leaf: int, subleaf: int, register: int) -> Var:
        registers = r.variables(0, 0, 0)
        r.do(f"call x86_64_sysvcc void @strop_cpuid(i32 {leaf}, i32 {subleaf}, {registers.start})")
        return registers[register]

    r.leave_if(cpuid(0, 0, _EAX) < 7, 0)
    for feature in ("xsave", *target.features):
        *where, bit = _X86_FEATURES[feature]
        r.leave_if(cpuid(*where) >> bit & 1 == 0, 0)
    state = _AVX512_STATE if "avx512f" in target.features else _AVX_STATE
    r.attributes = '"target-features"="+xsave"'
    r.leave_if(r.call("llvm.x86.xgetbv", r.full(0), r.full(0, "int32"), pure=False) & state != state, 0)
    head = "define internal x86_64_sysvcc void @strop_cpuid(i32 %leaf, i32 %subleaf, ptr %registers) naked nounwind"
    return [f"{head} prologue {constant_bytes(_CPUID)} {{ unreachable }}"]


def _check_arm(r: Routine, target: Target, triple: str) -> list[str]:
    definitions = []
    for feature in (feature for feature in target.features if feature != "neon"):
        word, bit, setting = ARM_FEATURES[feature]
        if "linux" in triple:
            r.leave_if(r.invoke("getauxval", word) >> bit & 1 == 0, 0)
        elif "apple" in triple:
            definitions.append(f"@strop_{feature} = private constant {constant_bytes(setting + bytes(1))}")
            value, size = r.variables(0), r.variables(4)
            name = Pointer(r, f"@strop_{feature}", INDEX)
            r.invoke("sysctlbyname", name, value.address, size.address, 0, 0, returns_int=True)
            r.leave_if(value[0] == 0, 0)
        else:
            raise UnsupportedError(f"{triple} has no known way to ask for {feature}; choose the target 'neon'")
    return definitions


def processor_check(target: Target, triple: str, architecture: str) -> tuple[Routine, list[str]]:
    """`strop_check()`, which gives 1 or 0 and itself runs on any processor, and the definitions that it needs."""
    r = Routine("strop_check", 0, architecture)
    definitions = []
    if target.features:
        definitions = _check_x86(r, target) if architecture == "x86_64" else _check_arm(r, target, triple)
    r.leave(r.full(1))
    return r, definitions
