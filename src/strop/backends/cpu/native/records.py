"""The records that Python and generated code share. Each is an array of 64-bit words, named here."""

from enum import IntEnum

LINE = 16
"""Words that different threads write lie this far apart: a cache line, or the pair that is fetched together."""

MOST_SPINS = 8192
"""How long a waiting thread spins before it sleeps. A spin takes 10 to 50 ns."""

FINISHED, PAUSED = 0, -1
"""Results of `execute`. A positive one is a kernel's error."""

LARGEST_WORD = 2**62
"""Sizes stay below this, so that the sum of two fits a word."""

JUMP = -1
"""In place of a kernel's number."""


class Base(IntEnum):
    """An operand is a base's address plus an offset. Sizes have the base 0; arrays are sources, then outputs."""

    ZERO = 0
    WEIGHTS = 1
    ARENA = 2
    ARRAYS = 3


class Table(IntEnum):
    """A program bound to sizes: this head, a `Row` per step, (base, offset) pairs, and the arrays' shapes."""

    STEPS = 0
    ARENA_BYTES = 1
    OPERANDS_AT = 2  # Where in the arena a step's operands are worked out.
    SCRATCH_AT = 3
    SCRATCH_BYTES = 4  # For each thread.
    THREADS = 5  # The most that any step uses.
    IS_BRIEF = 6  # Whether the call is over sooner than Python's lock could change hands.
    SHAPES = 7
    ROWS = 8


class Row(IntEnum):
    KERNEL = 0
    ITEMS = 1  # Or a jump's destination.
    OPERANDS = 2
    OPERAND_COUNT = 3
    THREADS = 4
    SLICE = 5  # The most items between two chances to pause.
    GRAIN = 6  # The fewest items worth handing to another thread.
    CYCLES = 7  # Of one slice.


class Cursor(IntEnum):
    """Where `execute` starts, and where it stopped."""

    STEP = 0
    ITEM = 1


class Pool(IntEnum):
    WORKERS = 0
    PATIENCE = 1  # Spins before a thread sleeps.
    WAIT = 2  # Functions of a lane's semaphore. Without them, threads only spin.
    POST = 3
    YIELD = 4  # A function that offers the core to another thread, or null.
    IS_CLOSED = 5
    IS_BUSY = LINE
    REMAINING = 2 * LINE
    STATUS = 2 * LINE + 1
    KERNEL = 3 * LINE
    OPERANDS = 3 * LINE + 1
    FIRST = 3 * LINE + 2
    SCRATCH = 3 * LINE + 3
    SCRATCH_BYTES = 3 * LINE + 4
    THREADS = 3 * LINE + 5
    GRAIN = 3 * LINE + 6
    LANES = 4 * LINE


class Lane(IntEnum):
    """A thread's own `LINE` of the pool. The first is the caller's."""

    ITEMS = 0  # Those of its share that nobody has claimed: from the low half's value up to the high half's.
    IS_ASLEEP = 1
    SEMAPHORE = 2
    INDEX = 3


class Context(IntEnum):
    """What the Python entries know of an executable: this head, then a `Signature` per array."""

    POOL = 0
    KERNELS = 1
    WEIGHTS = 2
    INPUTS = 3
    SOURCES = 4
    OUTPUTS = 5
    MAIN_THREAD = 6  # The address of its identity.
    CLOCK = 7
    NEW_ARRAY = 8  # NumPy's PyArray_NewFromDescr. All that follow are Python objects.
    ARRAY_TYPE = 9
    NONE = 10
    KNOWN_TABLES = 11
    FREE_ARENAS = 12
    POP_ARENA = 13
    NEW_ARENA = 14
    FAIL = 15
    DICT_TYPE = 16
    STATES = 17  # A list, and the methods of the lock that guards it.
    ACQUIRE = 18
    RELEASE = 19
    SIGNATURES = 20


class Signature(IntEnum):
    DTYPE = 0
    RANK = 1
    NAME = 2
    ITEM_BYTES = 3


KNOWN_TABLES = 509
"""Tables for shapes that were met before lie in a list of this length, at a hash of the sizes."""
HASH_FACTOR = 0x01000193
