"""Running AVX-512 code on a machine that lacks it: Bochs emulates a bare processor, which qemu cannot."""

import functools
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from tests.support import require

# As in boot.s. The first gigabyte is mapped to itself.
_PAGE_TABLES, _CALL, _STACK = 0x100000, 0x103000, 0x200000

_SETTINGS = """\
cpu: model=tigerlake, reset_on_triple_fault=0
megs: {megabytes}
romimage: file=rom, address=0xffff0000
optramimage1: file=memory, address={start}
display_library: term
magic_break: enabled=1
sound: driver=dummy
speaker: enabled=0
log: log
"""


@functools.cache
def _rom():
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(["as", Path(__file__).with_name("boot.s"), "-o", "boot.o"], cwd=folder, check=True)
        subprocess.run(["objcopy", "-O", "binary", "-j", ".text", "boot.o", "rom"], cwd=folder, check=True)
        return Path(folder, "rom").read_bytes()


def is_misread(assembly):
    """Bochs 2.7 gets these instructions' memory operands wrong when they name one of the upper 16 registers."""
    upper = r"%xmm(1[6-9]|[23]\d)"
    return re.search(rf"vpextrw\s+\$\d, {upper}, \S*\(|vpinsrb\s+\$\d+, \S*\(.*{upper}", assembly) is not None


def run_in_bochs(program, image, table, regions, band):
    """The status, the step, and the regions afterwards. Each region's base is `band` bytes into it."""
    require(shutil.which("bochs") and shutil.which("as"), "needs bochs and binutils")
    assert not image.imports, "there is no C library on a bare processor"
    memory = bytearray(_STACK - _PAGE_TABLES)

    def place(data):
        memory.extend(bytes(-len(memory) % 4096))
        memory.extend(data)
        return _PAGE_TABLES + len(memory) - len(data)

    def words(values):
        return np.array(values, np.int64).tobytes()

    code = place(image.code)
    starts = [place(region.tobytes()) for region in regions]
    kernels = [code + image.symbols[f"kernel_{number}"] for number in range(program.kernel_count)]
    pointers = [place(x) for x in (table.tobytes(), words([0, *(start + band for start in starts)]), words(kernels))]
    cursor, end = _CALL + 56, _PAGE_TABLES + len(memory)
    call = words([code + image.symbols["strop_execute"], *pointers, 0, cursor, 2**63 - 1, 0, 0, end])
    levels = words([_PAGE_TABLES + 0x1003]), words([_PAGE_TABLES + 0x2003]), words(np.arange(512) << 21 | 0x83)
    for page, data in enumerate([*levels, call]):
        memory[page * 4096 : page * 4096 + len(data)] = data

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "rom").write_bytes(_rom())
        (folder / "memory").write_bytes(memory)
        (folder / "settings").write_text(_SETTINGS.format(megabytes=len(memory) // 2**20 + 8, start=_PAGE_TABLES))
        (folder / "commands").write_text(f'c\nwritemem "after" {_PAGE_TABLES} {len(memory)}\nq\n')
        command = ["env", "TERM=vt100", "bochs", "-q", "-f", "settings", "-rc", "commands"]
        done = subprocess.run(command, cwd=folder, stdin=subprocess.DEVNULL, capture_output=True, timeout=300)
        assert b"Magic breakpoint" in done.stdout, done.stderr.decode() + (folder / "log").read_text()[-3000:]
        after = np.fromfile(folder / "after", np.uint8)
    status, *_, step = after[_CALL - _PAGE_TABLES :][:64].view(np.int64)
    return status, step, [after[start - _PAGE_TABLES :][: x.size] for start, x in zip(starts, regions, strict=True)]
