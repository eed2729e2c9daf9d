"""Linked machine code, and putting it where it can run."""

import struct
from dataclasses import dataclass, field

from strop.backends.cpu.native import system
from strop.graph import UnsupportedError


@dataclass(frozen=True)
class Image:
    """Code that runs at any page. `symbols` are offsets of functions; `imports`, of slots for library addresses."""

    code: bytes = field(repr=False)
    symbols: dict[str, int]
    imports: dict[str, int]


class Library:
    """An image in executable memory, which is unmapped when this is dropped."""

    def __init__(self, image: Image) -> None:
        addresses = {name: system.symbol_address(name) for name in image.imports}
        if missing := [name for name, address in addresses.items() if address is None]:
            raise UnsupportedError(f"generated code calls {', '.join(missing)}, which this system's C library lacks")
        code = bytearray(image.code)
        for name, slot in image.imports.items():
            struct.pack_into("<Q", code, slot, addresses[name])
        self.image = image
        self._memory = system.executable_memory(code)
        self._start = system.address(self._memory)

    def __getitem__(self, name: str) -> int:
        return self._start + self.image.symbols[name]
