"""`Routine`: an emitter for scalar code that calls, waits and shares memory. Every value is a 64-bit word."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from strop.backends.cpu.emit import Emitter, Index, Pointer, Var, module_text
from strop.backends.cpu.emit.values import BOOL, INDEX

Word = int | Var | Pointer


class Words:
    """An array of words in memory."""

    def __init__(self, routine: "Routine", start: Pointer) -> None:
        self.routine, self.start = routine, start

    def __add__(self, offset: Index) -> "Words":
        return Words(self.routine, self.start + offset)

    def __getitem__(self, index: Index) -> Var:
        return (self.start + index).load()

    def __setitem__(self, index: Index, value: Word) -> None:
        (self.start + index).store(self.routine.word(value))

    @property
    def address(self) -> Var:
        return self.routine.word(self.start)

    def read(self, index: Index, order: str = "seq_cst") -> Var:
        """An atomic load."""
        return self.routine.define(f"load atomic i64, {self.start + index} {order}, align 8", INDEX)

    def publish(self, index: Index, value: Word) -> None:
        """An atomic store, seen only after all earlier writes."""
        self.routine.do(f"store atomic {self.routine.word(value)}, {self.start + index} release, align 8")

    def update(self, index: Index, operation: str, value: Word) -> Var:
        """An atomic `xchg`, `sub` or `max`. It gives the old value."""
        return self.routine.define(
            f"atomicrmw {operation} {self.start + index}, {self.routine.word(value)} seq_cst", INDEX
        )

    def replace(self, index: Index, old: Var, new: Var) -> Var:
        """Compare and swap. It tells whether the word was `old`."""
        pair = self.routine.define(f"cmpxchg {self.start + index}, {old}, {new} seq_cst seq_cst", INDEX)
        return self.routine.define(f"extractvalue {{i64, i1}} {pair.ref}, 1", BOOL)


class Routine(Emitter):
    """A function from words to a word, which is 0 unless it leaves early."""

    def __init__(self, name: str, parameters: int, architecture: str) -> None:
        super().__init__()
        self.name, self.architecture = name, architecture
        self.attributes = ""
        self.parameters = [Var(self, f"%p{index}", INDEX) for index in range(parameters)]

    def word(self, value: Word) -> Var:
        if isinstance(value, Pointer):
            return self.pure(f"ptrtoint {value} to i64", INDEX)
        return value.to(INDEX) if isinstance(value, Var) else self.full(value)

    def pointer(self, address: Var) -> Pointer:
        return Pointer(self, self.pure(f"inttoptr {address} to ptr", INDEX).ref, INDEX)

    def words(self, address: Var) -> Words:
        return Words(self, self.pointer(address))

    def variables(self, *initial: Word) -> Words:
        """Words on the stack."""
        words = Words(self, Pointer(self, self.at_entry(f"alloca [{len(initial)} x i64]"), INDEX))
        for index, value in enumerate(initial):
            words[index] = value
        return words

    def stack(self, count: Var) -> Words:
        """A run-time number of words on the stack."""
        return Words(self, Pointer(self, self.define(f"alloca i64, {count}", INDEX).ref, INDEX))

    def invoke(self, function: str | Var, *arguments: Word, returns_int: bool = False) -> Var:
        """Call a function by name or address. Words are passed as pointers and C's integers are."""
        result = "i32" if returns_int else "i64"
        if isinstance(function, str):
            self.declarations.add(f"declare {result} @{function}({', '.join(['i64'] * len(arguments))})")
        callee = f"@{function}" if isinstance(function, str) else self.pointer(function).ref
        listed = ", ".join(str(self.word(argument)) for argument in arguments)
        return self.define(f"call {result} {callee}({listed})", np.dtype(np.int32) if returns_int else INDEX).to(INDEX)

    def leave_if(self, condition: Var, result: Word) -> None:
        with self.when(condition):
            self.leave(self.word(result))

    @contextmanager
    def forever(self) -> Iterator[Callable[[Var], None]]:
        """Repeat the block. The function that this gives ends the loop if its condition holds."""
        loop, after = self._fresh("loop"), self._fresh("end")

        def stop_if(condition: Var) -> None:
            following = self._fresh("next")
            self.do(f"br {condition}, label %{after}, label %{following}")
            self._start(following)

        self.do(f"br label %{loop}")
        self._start(loop)
        known = len(self._known)
        yield stop_if
        self._forget(known)
        self.do(f"br label %{loop}")
        self._start(after)

    def relax(self) -> None:
        """One spin of a waiting loop, which takes some tens of nanoseconds."""
        if self.architecture == "x86_64":
            self.call_void("llvm.x86.sse2.pause")
        else:
            self.call_void("llvm.aarch64.isb", self.full(15, np.int32))  # `yield` takes no time on most cores.

    def float_mode(self) -> Var:
        if self.architecture == "aarch64":
            return self.call("llvm.aarch64.get.fpcr", self.full(0), pure=False)
        mode = self.variables(0)
        self.call_void("llvm.x86.sse.stmxcsr", mode.start)
        return mode.start.view(np.int32).load().to(INDEX)

    def set_float_mode(self, mode: Var | None = None) -> None:
        """By default the mode that kernels run in: round to nearest, no traps, and denormals flushed to zero."""
        if self.architecture == "aarch64":
            self.call_void("llvm.aarch64.set.fpcr", self.word(1 << 24 if mode is None else mode))
        else:
            self.call_void("llvm.x86.sse.ldmxcsr", self.variables(0x9FC0 if mode is None else mode).start)


def constant_bytes(data: bytes) -> str:
    """An IR constant, with its type."""
    return f'[{len(data)} x i8] c"' + "".join(f"\\{byte:02x}" for byte in data) + '"'


def routines_text(routines: Sequence[Routine], public: Collection[str] | None = None) -> str:
    """A module of routines that may call each other. If `public` names some, the others are not seen outside it."""
    own = tuple(f"declare i64 @{routine.name}(" for routine in routines)
    declarations = (line for routine in routines for line in routine.declarations if not line.startswith(own))
    functions = []
    for r in routines:
        linkage = "hidden" if public is None else "dso_local" if r.name in public else "internal"
        head = f"define {linkage} i64 @{r.name}({', '.join(map(str, r.parameters))}) nounwind {r.attributes}"
        functions.append(f"{head} {{\n{r.body()}\nret i64 0\n}}")
    return module_text(functions, declarations)
