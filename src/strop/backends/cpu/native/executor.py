"""The generated function that walks a table of steps. It needs no library, so exported models use it too."""

from strop.backends.cpu.emit import Var
from strop.backends.cpu.native.records import FINISHED, JUMP, PAUSED, Base, Cursor, Pool, Row, Table
from strop.backends.cpu.native.routine import Routine, Words
from strop.backends.cpu.native.sharing import pool_routines, share


def _run_slice(
    r: Routine, table: Words, row: Words, bases: Words, kernel: Var, pool: Words, first: Var, count: Var
) -> Var:
    """Some items of a step, on the pool if that pays and no other caller has it."""
    operands, scratch = bases[Base.ARENA] + table[Table.OPERANDS_AT], bases[Base.ARENA] + table[Table.SCRATCH_AT]
    status, threads = r.variables(0), r.variables(1)
    with r.when((row[Row.THREADS] > 1) & (pool.address != 0)):
        wanted = r.min(r.min(row[Row.THREADS], count), pool.read(Pool.WORKERS) + 1)
        with r.when(wanted > 1), r.when(pool.update(Pool.IS_BUSY, "xchg", 1) == 0):
            threads[0] = wanted
    with r.when(threads[0] > 1):
        job = {
            Pool.KERNEL: kernel,
            Pool.OPERANDS: operands,
            Pool.FIRST: first,
            Pool.SCRATCH: scratch,
            Pool.SCRATCH_BYTES: table[Table.SCRATCH_BYTES],
            Pool.THREADS: threads[0],
            Pool.GRAIN: row[Row.GRAIN],
        }
        status[0] = share(r, pool, count, job)
    with r.when((threads[0] == 1) & (count > 0)):
        status[0] = r.invoke(kernel, operands, first, first + count, scratch, returns_int=True)
    return status[0]


def _execute(architecture: str) -> Routine:
    """`execute(table, bases, kernels, pool, cursor, cycles)` runs from the cursor on, and gives a status.

    It pauses once the steps' estimated cycles exceed `cycles`, and can be called again to go on. After
    an error, the cursor is at the step that failed. `pool` may be null.
    """
    r = Routine("strop_execute", 6, architecture)
    table, bases, kernels, pool, cursor = map(r.words, r.parameters[:5])
    budget, result = r.variables(r.parameters[5]), r.variables(FINISHED)
    operands = r.words(bases[Base.ARENA] + table[Table.OPERANDS_AT])
    mode = r.float_mode()
    r.set_float_mode()
    with r.forever() as stop_if:
        step = cursor[Cursor.STEP]
        stop_if(step >= table[Table.STEPS])
        row = table + Table.ROWS + step * len(Row)
        pairs, operand_count = table + row[Row.OPERANDS], row[Row.OPERAND_COUNT]
        for index in r.range(operand_count):
            operands[index] = bases[pairs[index * 2]] + pairs[index * 2 + 1]
        kernel, items = row[Row.KERNEL], row[Row.ITEMS]
        with r.when(kernel == JUMP):
            cursor[Cursor.STEP] = items
            with r.when(operand_count != 0), r.when(r.pointer(operands[0]).view(bool).load()):
                cursor[Cursor.STEP] = step + 1
        with r.when(kernel != JUMP):
            first = cursor[Cursor.ITEM]
            count = r.min(items - first, row[Row.SLICE])
            result[0] = _run_slice(r, table, row, bases, kernels[kernel], pool, first, count)
            stop_if(result[0] != 0)
            is_done = first + count >= items
            cursor[Cursor.STEP] = r.select(is_done, step + 1, step)
            cursor[Cursor.ITEM] = r.select(is_done, 0, first + count)
        budget[0] = budget[0] - row[Row.CYCLES]
        result[0] = r.select(budget[0] < 0, PAUSED, FINISHED)
        stop_if(result[0] != FINISHED)
    r.set_float_mode(mode)
    r.leave(result[0])
    return r


def executor_routines(architecture: str) -> list[Routine]:
    return [_execute(architecture), *pool_routines(architecture)]
