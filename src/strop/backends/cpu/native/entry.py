"""The generated functions that Python calls: `METH_FASTCALL` entries from arrays to new arrays.

They take nothing but plain contiguous arrays of the very dtypes and shapes that a table was made for.
For anything else they return None, and Python converts it or says what is wrong.
"""

import sys

import numpy as np

from strop.backends.cpu.emit import Index, Var
from strop.backends.cpu.native.records import (
    FINISHED,
    HASH_FACTOR,
    KNOWN_TABLES,
    LARGEST_WORD,
    PAUSED,
    Base,
    Context,
    Cursor,
    Pool,
    Signature,
    Table,
)
from strop.backends.cpu.native.routine import Routine, Words
from strop.backends.protocol import Shortcuts
from strop.graph.formulas import OPERATIONS

# Words of Python's and NumPy's objects. NumPy's are part of its stable binary interface.
_HEAD = object.__basicsize__ // 8
_TYPE = _HEAD - 1
_DATA, _RANK, _SIZES, _DTYPE, _FLAGS = _HEAD, _HEAD + 1, _HEAD + 2, _HEAD + 5, _HEAD + 6
_SCALAR_TYPE, _BYTE_ORDER = _HEAD, 8 * _HEAD + 10  # Of a dtype; the second counts bytes.
_C_CONTIGUOUS, _WRITEABLE = 0x1, 0x400
_FOREIGN_ORDER = ord(">" if sys.byteorder == "little" else "<")

_CYCLES_BETWEEN_CLOCKS = 500_000
_NANOSECONDS_BETWEEN_SIGNALS = 20_000_000


def _data(r: Routine, array: Var) -> Words:
    return r.words(r.words(array)[_DATA])


def _signature(context: Words, index: Index) -> Words:
    return context + Context.SIGNATURES + index * len(Signature)


def _release(r: Routine, objects: Words, count: Var) -> None:
    for index in r.range(count):
        r.invoke("Py_DecRef", objects[index])


def _leave_if_unfit(r: Routine, context: Words, array: Words, signature: Words, flags: int, result: int) -> None:
    """Unless the object is an array with these flags, and with the signature's dtype and rank."""
    r.leave_if(array[_TYPE] != context[Context.ARRAY_TYPE], result)
    dtype = r.words(array[_DTYPE])
    unfit = dtype[_SCALAR_TYPE] != r.words(signature[Signature.DTYPE])[_SCALAR_TYPE]
    unfit |= (dtype.start.view(np.uint8) + _BYTE_ORDER).load() == _FOREIGN_ORDER
    unfit |= (array + _RANK).start.view(np.int32).load().to(np.int64) != signature[Signature.RANK]
    r.leave_if(unfit | (array[_FLAGS] & flags != flags), result)


def _hash(architecture: str) -> Routine:
    """`hash(context, sources)` gives the place of their shapes among the known tables; -1 if one is of no use."""
    r = Routine("strop_hash", 2, architecture)
    context, sources = map(r.words, r.parameters)
    total = r.variables(0)
    for index in r.range(context[Context.SOURCES]):
        array, signature = r.words(sources[index]), _signature(context, index)
        _leave_if_unfit(r, context, array, signature, _C_CONTIGUOUS, -1)
        for axis in r.range(signature[Signature.RANK]):
            total[0] = (total[0] * HASH_FACTOR + r.words(array[_SIZES])[axis]) & 0xFFFFFFFF
    r.leave(total[0] % KNOWN_TABLES)
    return r


def _fits(architecture: str) -> Routine:
    """`fits(context, table, sources)` tells whether a table object, which may be None, was made for their shapes."""
    r = Routine("strop_fits", 3, architecture)
    context, sources = r.words(r.parameters[0]), r.words(r.parameters[2])
    r.leave_if(r.parameters[1] == context[Context.NONE], 0)
    table = _data(r, r.parameters[1])
    at = r.variables(table[Table.SHAPES])
    for index in r.range(context[Context.SOURCES]):
        for axis in r.range(_signature(context, index)[Signature.RANK]):
            r.leave_if(r.words(r.words(sources[index])[_SIZES])[axis] != table[at[0]], 0)
            at[0] = at[0] + 1
    r.leave(r.full(1))
    return r


def _find(architecture: str) -> Routine:
    """`find(context, sources)` gives their known table, or null."""
    r = Routine("strop_find", 2, architecture)
    context = r.words(r.parameters[0])
    place = r.invoke("strop_hash", *r.parameters)
    r.leave_if(place < 0, 0)
    table = r.invoke("PyList_GetItem", context[Context.KNOWN_TABLES], place)
    r.leave_if(r.invoke("strop_fits", context.address, table, r.parameters[1]) == 0, 0)
    # A forked child has no workers until Python has seen a call.
    r.leave_if(_data(r, table)[Table.THREADS] > r.words(context[Context.POOL])[Pool.WORKERS] + 1, 0)
    r.leave(table)
    return r


def _may_fill(architecture: str) -> Routine:
    """`may_fill(context, table, arrays)` tells whether kernels can write straight into the outputs that are not null.

    `arrays` are the sources and then the outputs. No output may overlap another array.
    """
    r = Routine("strop_may_fill", 3, architecture)
    context, table, arrays = r.words(r.parameters[0]), _data(r, r.parameters[1]), r.words(r.parameters[2])
    count = context[Context.SOURCES] + context[Context.OUTPUTS]
    at, ends = r.variables(table[Table.SHAPES]), r.stack(count)
    for index in r.range(count):
        array, signature, is_output = (
            r.words(arrays[index]),
            _signature(context, index),
            index >= context[Context.SOURCES],
        )
        with r.when(array.address != 0):
            with r.when(is_output):
                _leave_if_unfit(r, context, array, signature, _C_CONTIGUOUS | _WRITEABLE, 0)
            size = [signature[Signature.ITEM_BYTES]]
            for axis in r.range(signature[Signature.RANK], carry=size):
                r.leave_if(r.words(array[_SIZES])[axis] != table[at[0] + axis], 0)
                size[0] *= table[at[0] + axis]
            ends[index] = array[_DATA] + size[0]
            for other in r.range(r.select(is_output, index, 0)):
                with r.when(arrays[other] != 0):
                    r.leave_if((array[_DATA] < ends[other]) & (r.words(arrays[other])[_DATA] < ends[index]), 0)
        at[0] = at[0] + signature[Signature.RANK]
    r.leave(r.full(1))
    return r


def _take_arena(architecture: str) -> Routine:
    """`take_arena(context, table)` gives an arena that no other call has, or null with an exception."""
    r = Routine("strop_take_arena", 2, architecture)
    context, table = r.words(r.parameters[0]), r.parameters[1]
    with r.when(r.invoke("PyList_Size", context[Context.FREE_ARENAS]) > 0):
        arena = r.invoke("PyObject_CallNoArgs", context[Context.POP_ARENA])
        r.leave_if(arena == 0, 0)
        r.leave_if(r.words(r.words(arena)[_SIZES])[0] >= _data(r, table)[Table.ARENA_BYTES], arena)
        r.invoke("Py_DecRef", arena)
    r.leave(r.invoke("PyObject_CallOneArg", context[Context.NEW_ARENA], table))
    return r


def _now(r: Routine, context: Words) -> Var:
    time = r.variables(0, 0)
    r.invoke("clock_gettime", context[Context.CLOCK], time.address, returns_int=True)
    return time[0] * 10**9 + time[1]


def _finish(architecture: str) -> Routine:
    """`finish(context, table, bases, nanoseconds)` executes to the end. It gives 1, or 0 with an exception.

    If `nanoseconds` is not null, each step's time is added to it.
    """
    r = Routine("strop_finish", 4, architecture)
    context, table, bases, times = map(r.words, r.parameters)
    is_timed, keeps_lock = times.address != 0, table[Table.IS_BRIEF] != 0
    cursor, status, thread_state, deadline, start = r.variables(0, 0), *(r.variables(0) for _ in range(4))
    with r.when(~keeps_lock):
        thread_state[0] = r.invoke("PyEval_SaveThread")
    with r.forever() as stop_if:
        step = cursor[Cursor.STEP]
        with r.when(is_timed):
            start[0] = _now(r, context)
        cycles = r.select(is_timed, -1, _CYCLES_BETWEEN_CLOCKS)
        arguments = table.address, bases.address, context[Context.KERNELS], context[Context.POOL], cursor.address
        status[0] = r.invoke("strop_execute", *arguments, cycles)
        stop_if(status[0] != PAUSED)
        now = _now(r, context)
        with r.when(is_timed):
            times[step] = times[step] + (now - start[0])
        # Only the main thread handles signals, so no other needs to fight for Python's lock.
        is_main = r.invoke("PyThread_get_thread_ident") == r.words(context[Context.MAIN_THREAD])[0]
        with r.when(is_main & ~keeps_lock & (now > deadline[0])):
            with r.when(deadline[0] != 0):
                r.invoke("PyEval_RestoreThread", thread_state[0])
                r.leave_if(r.invoke("PyErr_CheckSignals", returns_int=True) != 0, 0)
                thread_state[0] = r.invoke("PyEval_SaveThread")
            deadline[0] = _now(r, context) + _NANOSECONDS_BETWEEN_SIGNALS
    with r.when(~keeps_lock):
        r.invoke("PyEval_RestoreThread", thread_state[0])
    r.leave_if(status[0] == FINISHED, 1)
    failure = r.invoke("PyLong_FromLongLong", (cursor[Cursor.STEP] << 32) | status[0])
    with r.when(failure != 0):
        r.invoke("PyObject_CallOneArg", context[Context.FAIL], failure)
        r.invoke("Py_DecRef", failure)
    return r


def _perform(architecture: str) -> Routine:
    """`perform(context, table, sources, nanoseconds, given)` gives a tuple of outputs, or null with an exception.

    `given` is null, or has for each output an array to fill, or null. The other outputs are new.
    """
    r = Routine("strop_perform", 5, architecture)
    context, table_object, sources = r.words(r.parameters[0]), r.parameters[1], r.words(r.parameters[2])
    table, source_count, output_count = _data(r, table_object), context[Context.SOURCES], context[Context.OUTPUTS]
    bases = r.stack(source_count + output_count + Base.ARRAYS)
    outputs = r.invoke("PyTuple_New", output_count)
    r.leave_if(outputs == 0, 0)
    sizes, is_fine = r.variables((table + table[Table.SHAPES]).address), r.variables(1)
    # Other threads may drop what they own while this one is without Python's lock.
    r.invoke("Py_IncRef", table_object)
    for index in r.range(source_count):
        r.invoke("Py_IncRef", sources[index])
        bases[index + Base.ARRAYS] = r.words(sources[index])[_DATA]
        sizes[0] = sizes[0] + _signature(context, index)[Signature.RANK] * 8
    for index in r.range(output_count):
        signature = _signature(context, source_count + index)
        dtype, rank = signature[Signature.DTYPE], signature[Signature.RANK]
        found = [r.full(0)]
        with r.when(r.parameters[4] != 0, found):
            found[0] = r.words(r.parameters[4])[index]
            r.invoke("Py_IncRef", found[0])  # It lets null pass.
        with r.when(found[0] == 0, found):
            r.invoke("Py_IncRef", dtype)
            arguments = context[Context.ARRAY_TYPE], dtype, rank, sizes[0]
            found[0] = r.invoke(context[Context.NEW_ARRAY], *arguments, 0, 0, 0, 0)
        array = found[0]
        is_fine[0] = is_fine[0] & r.word(array != 0)
        with r.when(array != 0):
            bases[source_count + index + Base.ARRAYS] = r.words(array)[_DATA]
            r.invoke("PyTuple_SetItem", outputs, index, array, returns_int=True)
        sizes[0] = sizes[0] + rank * 8
    with r.when(is_fine[0] != 0):
        arena = r.invoke("strop_take_arena", context.address, table_object)
        is_fine[0] = 0
        with r.when(arena != 0):
            bases[Base.ZERO], bases[Base.WEIGHTS], bases[Base.ARENA] = (
                0,
                context[Context.WEIGHTS],
                r.words(arena)[_DATA],
            )
            is_fine[0] = r.invoke("strop_finish", context.address, table.address, bases.address, r.parameters[3])
            with r.when(r.invoke("PyList_Append", context[Context.FREE_ARENAS], arena, returns_int=True) != 0):
                is_fine[0] = 0
            r.invoke("Py_DecRef", arena)
    _release(r, sources, source_count)
    r.invoke("Py_DecRef", table_object)
    r.leave_if(is_fine[0] != 0, outputs)
    r.invoke("Py_DecRef", outputs)
    return r


def _entry(name: str, architecture: str) -> tuple[Routine, Words, Words, Var]:
    """A routine, its context, its arguments and their number. Its `self` is a tuple with the context first."""
    r = Routine(name, 3, architecture)
    return r, _data(r, r.invoke("PyTuple_GetItem", r.parameters[0], 0)), r.words(r.parameters[1]), r.parameters[2]


def _decline_if(r: Routine, context: Words, condition: Var) -> None:
    with r.when(condition):
        r.invoke("Py_IncRef", context[Context.NONE])
        r.leave(context[Context.NONE])


def _sources(r: Routine, context: Words) -> Words:
    """Room for the sources and the outputs, with the states in place."""
    inputs, sources = context[Context.INPUTS], r.stack(context[Context.SOURCES] + context[Context.OUTPUTS])
    for index in r.range(inputs, context[Context.SOURCES]):
        sources[index] = r.invoke("PyList_GetItem", context[Context.STATES], index - inputs)
        r.leave_if(sources[index] == 0, 0)
    return sources


def _locking(name: str, architecture: str) -> Routine:
    """The entry that holds the states' lock, if there are any, while it calls its `_unlocked` routine."""
    r, context, _, _ = _entry(name, architecture)
    with r.when(context[Context.SOURCES] == context[Context.INPUTS]):
        r.leave(r.invoke(f"{name}_unlocked", *r.parameters))
    acquired = r.invoke("PyObject_CallNoArgs", context[Context.ACQUIRE])
    r.leave_if(acquired == 0, 0)
    r.invoke("Py_DecRef", acquired)
    result, error = r.invoke(f"{name}_unlocked", *r.parameters), r.variables(0, 0, 0)
    with r.when(result == 0):  # Nothing may be called while an exception is set.
        r.invoke("PyErr_Fetch", *((error + part).address for part in range(3)))
    r.invoke("Py_DecRef", r.invoke("PyObject_CallNoArgs", context[Context.RELEASE]))
    with r.when(result == 0):
        r.invoke("PyErr_Restore", *(error[part] for part in range(3)))
    r.leave(result)
    return r


def _perform_known(r: Routine, context: Words, sources: Words, *, fills: bool = False) -> Var:
    """With `fills`, the arrays for the outputs follow the sources."""
    table = r.invoke("strop_find", context.address, sources.address)
    _decline_if(r, context, table == 0)
    if fills:
        _decline_if(r, context, r.invoke("strop_may_fill", context.address, table, sources.address) == 0)
    given = (sources + context[Context.SOURCES]).address if fills else 0
    outputs = r.invoke("strop_perform", context.address, table, sources.address, 0, given)
    r.leave_if(outputs == 0, 0)
    return outputs


def _call_in_order(architecture: str) -> Routine:
    """`in_order(inputs)` takes a tuple, and gives the one output or a tuple of several."""
    r, context, arguments, count = _entry("strop_in_order_unlocked", architecture)
    _decline_if(r, context, count != 1)
    size = r.invoke("PyTuple_Size", arguments[0])
    r.leave_if(size < 0, 0)
    _decline_if(r, context, size != context[Context.INPUTS])
    sources = _sources(r, context)
    for index in r.range(size):
        sources[index] = r.invoke("PyTuple_GetItem", arguments[0], index)
    outputs = _perform_known(r, context, sources)
    r.leave_if(context[Context.OUTPUTS] != 1, outputs)
    only = r.invoke("PyTuple_GetItem", outputs, 0)
    r.invoke("Py_IncRef", only)
    r.invoke("Py_DecRef", outputs)
    r.leave(only)
    return r


def _call_by_name(architecture: str, *, fills: bool) -> Routine:
    """`by_name(feeds)` takes a dict and gives one. `into(feeds, out)` fills the arrays of `out`."""
    r, context, arguments, count = _entry(f"strop_{'into' if fills else 'by_name'}_unlocked", architecture)
    inputs, source_count, dicts = context[Context.INPUTS], context[Context.SOURCES], 1 + fills
    sources = _sources(r, context)
    _decline_if(r, context, count != dicts)
    for place in range(dicts):
        _decline_if(r, context, r.words(arguments[place])[_TYPE] != context[Context.DICT_TYPE])
    _decline_if(r, context, r.invoke("PyDict_Size", arguments[0]) != inputs)
    for index in r.range(inputs):
        sources[index] = r.invoke("PyDict_GetItem", arguments[0], _signature(context, index)[Signature.NAME])
        _decline_if(r, context, sources[index] == 0)
    if fills:
        unmatched = [r.invoke("PyDict_Size", arguments[1])]
        for index in r.range(source_count, source_count + context[Context.OUTPUTS], carry=unmatched):
            sources[index] = r.invoke("PyDict_GetItem", arguments[1], _signature(context, index)[Signature.NAME])
            unmatched[0] -= r.word(sources[index] != 0)
        _decline_if(r, context, unmatched[0] != 0)
    outputs = _perform_known(r, context, sources, fills=fills)
    results = r.variables(r.invoke("PyDict_New"))
    for index in r.range(context[Context.OUTPUTS]):
        with r.when(results[0] != 0):
            name, array = (
                _signature(context, source_count + index)[Signature.NAME],
                r.invoke("PyTuple_GetItem", outputs, index),
            )
            with r.when(r.invoke("PyDict_SetItem", results[0], name, array, returns_int=True) != 0):
                r.invoke("Py_DecRef", results[0])
                results[0] = 0
    r.invoke("Py_DecRef", outputs)
    r.leave(results[0])
    return r


def _call_with_table(architecture: str) -> Routine:
    """`with_table(table, nanoseconds, *sources)` gives a tuple. `nanoseconds` is an int64 array or None."""
    r, context, arguments, count = _entry("strop_with_table", architecture)
    sources, times = arguments + 2, r.variables(0)
    _decline_if(r, context, count != context[Context.SOURCES] + 2)
    _decline_if(r, context, r.invoke("strop_hash", context.address, sources.address) < 0)
    _decline_if(r, context, r.invoke("strop_fits", context.address, arguments[0], sources.address) == 0)
    with r.when(arguments[1] != context[Context.NONE]):
        times[0] = r.words(arguments[1])[_DATA]
    r.leave(r.invoke("strop_perform", context.address, arguments[0], sources.address, times[0], 0))
    return r


def _calculate(architecture: str) -> Routine:
    """`calculate(code, registers)` is a `Calculator`."""
    r = Routine("strop_calculate", 3, architecture)
    code, array = (r.words(r.parameters[1])[index] for index in range(2))
    registers, fits = _data(r, array), [r.full(True, bool)]
    for index in r.range(r.words(r.words(code)[_SIZES])[0], carry=fits):
        instruction = _data(r, code).start.view(np.int32) + index * 4
        number, target, left, right = ((instruction + part).load().to(np.int64) for part in range(4))
        is_ = {name: number == place for place, name in enumerate(OPERATIONS)}
        a, b = registers[left], registers[right]
        result = [r.select(is_["add"], a + b, r.select(is_["mul"], a * b, r.select(is_["min"] == (a < b), a, b)))]
        with r.when(is_["floordiv"], result):
            # After an overflow, `a` may be the one number that cannot be divided by -1.
            divisor = r.select((b == 0) | ~fits[0], 1, b)
            is_rounded_up = (a % divisor != 0) & (a ^ divisor < 0)
            result[0] = r.select(b == 0, 0, a // divisor - r.word(is_rounded_up))
        size = r.select(is_["mul"], a.to(np.float64) * b.to(np.float64), result[0].to(np.float64))
        fits[0] &= r.intrinsic("fabs", size) < LARGEST_WORD / 2
        registers[target] = result[0]
    r.leave(r.invoke("PyBool_FromLong", fits[0]))
    return r


def entry_routines(architecture: str) -> list[Routine]:
    makers = (
        _hash,
        _fits,
        _find,
        _may_fill,
        _take_arena,
        _finish,
        _perform,
        _call_in_order,
        _call_with_table,
        _calculate,
    )
    by_name = [_call_by_name(architecture, fills=fills) for fills in (False, True)]
    locking = [_locking(f"strop_{name}", architecture) for name in Shortcuts._fields]
    return [*(make(architecture) for make in makers), *by_name, *locking]
