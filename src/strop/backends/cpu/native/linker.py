"""A small linker from LLVM's ELF objects to one position-independent image.

Loading an image needs no LLVM, whose import alone takes longer than a whole warm start. It also makes an
undefined symbol an error, where LLVM's own loader would jump to address zero.
"""

import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from strop.backends.cpu.native.image import Image
from strop.graph import UnsupportedError

_X86_64, _AARCH64 = 62, 183
_SYMBOL_TABLE, _RELOCATIONS, _ZEROS = 2, 4, 8
_ALLOCATED = 2

# Each import has a stub that jumps to the address stored 8 bytes after its start.
_STUBS = {
    _X86_64: b"\xff\x25\x02\x00\x00\x00\xcc\xcc",  # jmp *2(%rip)
    _AARCH64: struct.pack("<2I", 0x58000050, 0xD61F0200),  # ldr x16, .+8; br x16
}

_X86_RELATIVE = (2, 4)  # PC32, PLT32
_X86_THROUGH_TABLE = (9, 41, 42)  # GOTPCREL and its relaxable forms
_ARM_RELATIVE = 261  # PREL32
_ARM_PAGE = (275, 311)  # ADR_PREL_PG_HI21, ADR_GOT_PAGE
_ARM_BRANCH = (282, 283)  # JUMP26, CALL26
_ARM_PAGE_OFFSET_SHIFTS = {277: 0, 278: 0, 284: 1, 285: 2, 286: 3, 299: 4, 312: 3}  # ADD, LDST8..128, LD64_GOT
_ARM_THROUGH_TABLE = (311, 312)


class _Section(NamedTuple):
    name: int
    kind: int
    flags: int
    address: int
    offset: int
    size: int
    link: int
    info: int
    alignment: int
    entry_size: int


class _Symbol(NamedTuple):
    name: str
    is_global: bool
    section: int
    value: int


@dataclass
class _Object:
    data: bytes

    def __post_init__(self) -> None:
        self.machine, start, count = struct.unpack_from("<18xH20xQ12xH", self.data)
        self.sections = [_Section(*row) for row in struct.iter_unpack("<IIQQQQIIQQ", self.data[start:][: 64 * count])]
        table = next(section for section in self.sections if section.kind == _SYMBOL_TABLE)
        names = self.contents(self.sections[table.link])
        self.symbols = [
            _Symbol(names[name : names.index(0, name)].decode(), info >> 4 != 0, section, value)
            for name, info, section, value in struct.iter_unpack("<IBxHQ8x", self.contents(table))
        ]
        self.starts: dict[int, int] = {}

    def contents(self, section: _Section) -> bytes:
        return (
            bytes(section.size) if section.kind == _ZEROS else self.data[section.offset : section.offset + section.size]
        )

    def relocations(self) -> Iterator[tuple[int, int, _Symbol, int]]:
        """The place in the image, the kind, the symbol and the addend of each."""
        for section in self.sections:
            if section.kind == _RELOCATIONS and section.info in self.starts:
                for offset, kind, symbol, addend in struct.iter_unpack("<QIIq", self.contents(section)):
                    yield self.starts[section.info] + offset, kind, self.symbols[symbol], addend


def _patch(code: bytearray, place: int, kind: int, target: int) -> None:
    (word,) = struct.unpack_from("<I", code, place)
    if kind in (*_X86_RELATIVE, *_X86_THROUGH_TABLE, _ARM_RELATIVE):
        word = (target - place) & 0xFFFFFFFF
    elif kind in _ARM_PAGE:
        pages = (target >> 12) - (place >> 12)
        word |= (pages & 3) << 29 | (pages >> 2 & 0x7FFFF) << 5
    elif kind in _ARM_BRANCH:
        word |= (target - place) >> 2 & 0x3FFFFFF
    elif kind in _ARM_PAGE_OFFSET_SHIFTS:
        word |= (target & 0xFFF) >> _ARM_PAGE_OFFSET_SHIFTS[kind] << 10
    else:
        raise UnsupportedError(f"generated code needs the ELF relocation {kind}, which Strop's linker lacks")
    struct.pack_into("<I", code, place, word)


def link(objects: Sequence[bytes]) -> Image:
    """Lay out the objects' code and constants. They may hold no addresses and no variables."""
    code = bytearray()
    symbols: dict[str, int] = {}
    imports: dict[str, int] = {}

    def append(contents: bytes, alignment: int) -> int:
        code.extend(bytes(-len(code) % max(alignment, 1)))
        code.extend(contents)
        return len(code) - len(contents)

    parsed = [_Object(data) for data in objects]
    for unit in parsed:
        if unit.machine not in _STUBS:
            raise UnsupportedError("the cpu backend runs on x86-64 and AArch64; use backends=['reference']")
        for index, section in enumerate(unit.sections):
            if section.flags & _ALLOCATED:
                unit.starts[index] = append(unit.contents(section), section.alignment)
        defined = (symbol for symbol in unit.symbols if symbol.is_global and symbol.section in unit.starts)
        symbols.update({symbol.name: unit.starts[symbol.section] + symbol.value for symbol in defined})
    for unit in parsed:
        for place, kind, symbol, addend in unit.relocations():
            through_table = kind in (*_X86_THROUGH_TABLE, *_ARM_THROUGH_TABLE)
            if symbol.section in unit.starts or symbol.name in symbols:
                assert not through_table, f"{symbol.name} must be internal or hidden to have its address taken"
                local = unit.starts.get(symbol.section)
                target = symbols[symbol.name] if local is None else local + symbol.value
            else:
                if symbol.name not in imports:
                    imports[symbol.name] = append(_STUBS[unit.machine] + bytes(8), 16) + 8
                target = imports[symbol.name] - (0 if through_table else 8)
            _patch(code, place, kind, target + addend)
    return Image(bytes(code), symbols, imports)
