"""The thread pool's generated code: how a step's items are shared out, claimed and stolen.

The caller gives each thread's lane one contiguous share, the same from step to step, so that data stays
in its cache. A thread claims items from its own lane, and then from the others'. A step ends when its
items are done, whoever did them, so a worker that is late or asleep delays nobody.

A worker reads the step's description only after claiming items of it. The step cannot end before the
worker reports those, so what it reads is never stale, and no generation count is needed.
"""

from collections.abc import Callable

from strop.backends.cpu.emit import Var
from strop.backends.cpu.native.records import LINE, Lane, Pool
from strop.backends.cpu.native.routine import Routine, Words

_SPINS_BETWEEN_YIELDS = 256
_NEIGHBOURS = 3  # The lanes that a worker steals from. Only the caller looks at them all.


def _lane(pool: Words, index: Var | int) -> Words:
    return pool + Pool.LANES + index * LINE


def _wait_until(r: Routine, pool: Words, lane: Words, is_ready: Callable[[], Var], *, yields: bool = False) -> None:
    """Spin for a while, and then sleep until `_wake` is called on this lane."""
    spins = r.variables(0)
    with r.forever() as stop_if:
        stop_if(is_ready())
        r.relax()
        spins[0] = spins[0] + 1
        if yields:
            # On a crowded machine, a worker should lose its core now, and not while it holds items.
            with r.when((spins[0] % _SPINS_BETWEEN_YIELDS == 0) & (pool[Pool.YIELD] != 0)):
                r.invoke(pool[Pool.YIELD])
        with r.when((spins[0] > pool[Pool.PATIENCE]) & (pool[Pool.WAIT] != 0)):
            lane.update(Lane.IS_ASLEEP, "xchg", 1)
            with r.when(is_ready()):
                # If a waker has cleared the flag already, its post must be taken.
                stop_if(lane.update(Lane.IS_ASLEEP, "xchg", 0) != 0)
            r.invoke(pool[Pool.WAIT], lane[Lane.SEMAPHORE], 1)
            spins[0] = 0


def _wake(r: Routine, pool: Words, lane: Words) -> None:
    with r.when(lane.read(Lane.IS_ASLEEP) != 0), r.when(lane.update(Lane.IS_ASLEEP, "xchg", 0) != 0):
        r.invoke(pool[Pool.POST], lane[Lane.SEMAPHORE])


def _bounds(items: Var) -> tuple[Var, Var]:
    return items & 0xFFFFFFFF, items >> 32


def _has_items(lane: Words) -> Var:
    begin, end = _bounds(lane.read(Lane.ITEMS))
    return begin < end


def _drain(architecture: str) -> Routine:
    """`drain(pool, thread, owner)` does the items in the owner's lane, and gives the number that it did."""
    r = Routine("strop_drain", 3, architecture)
    pool, thread, owner = r.words(r.parameters[0]), r.parameters[1], r.parameters[2]
    lane, done, is_own = _lane(pool, owner), r.variables(0), thread == owner
    with r.forever() as stop_if:
        items = lane.read(Lane.ITEMS)
        begin, end = _bounds(items)
        stop_if(begin >= end)
        # The owner takes most from the front and a thief half from the back. Neither leaves a crumb.
        left = (end - begin) >> r.select(is_own, 2, 1)
        left = r.select(left < pool.read(Pool.GRAIN, "monotonic"), 0, left)
        cut = r.select(is_own, end - left, begin + left)
        with r.when(lane.replace(Lane.ITEMS, items, r.select(is_own, cut | (end << 32), begin | (cut << 32)))):
            first, last = r.select(is_own, begin, cut), r.select(is_own, cut, end)
            scratch = pool[Pool.SCRATCH] + thread * pool[Pool.SCRATCH_BYTES]
            arguments = pool[Pool.OPERANDS], pool[Pool.FIRST] + first, pool[Pool.FIRST] + last, scratch
            status = r.invoke(pool[Pool.KERNEL], *arguments, returns_int=True)
            with r.when(status != 0):
                pool.update(Pool.STATUS, "max", status)
            done[0] = done[0] + (last - first)
    r.leave(done[0])
    return r


def _steal(r: Routine, pool: Words, thread: Var, lanes: Var, done: Words) -> None:
    threads = pool[Pool.THREADS]
    for distance in r.range(1, r.min(lanes, threads)):
        owner = r.select(thread + distance < threads, thread + distance, thread + distance - threads)
        done[0] = done[0] + r.invoke("strop_drain", pool.address, thread, owner)


def _work(architecture: str) -> Routine:
    """`work(lane)` is a worker thread's whole life. It returns when the pool is closed."""
    r = Routine("strop_work", 1, architecture)
    lane = r.words(r.parameters[0])
    thread = lane[Lane.INDEX]
    pool = lane + (-Pool.LANES - thread * LINE)
    mode, done = r.float_mode(), r.variables(0)
    r.set_float_mode()
    with r.forever() as stop_if:
        _wait_until(r, pool, lane, lambda: _has_items(lane) | (pool.read(Pool.IS_CLOSED) != 0), yields=True)
        stop_if(pool.read(Pool.IS_CLOSED) != 0)
        done[0] = r.invoke("strop_drain", pool.address, thread, thread)
        with r.when(done[0] != 0):
            _steal(r, pool, thread, r.full(1 + _NEIGHBOURS), done)
            with r.when(pool.update(Pool.REMAINING, "sub", done[0]) == done[0]):
                _wake(r, pool, _lane(pool, 0))
    r.set_float_mode(mode)
    return r


def _close(architecture: str) -> Routine:
    """`close(pool)` makes every worker return."""
    r = Routine("strop_close", 1, architecture)
    pool = r.words(r.parameters[0])
    pool.update(Pool.IS_CLOSED, "xchg", 1)
    for worker in r.range(1, pool[Pool.WORKERS] + 1):
        _wake(r, pool, _lane(pool, worker))
    return r


def share(r: Routine, pool: Words, items: Var, job: dict[Pool, Var]) -> Var:
    """Run a step on several threads, and give its status. The caller has taken `Pool.IS_BUSY`, which this releases."""
    threads = job[Pool.THREADS]
    for field, value in {**job, Pool.REMAINING: items, Pool.STATUS: r.full(0)}.items():
        pool[field] = value
    for thread in r.range(threads):
        begin, end = items * thread // threads, items * (thread + 1) // threads
        _lane(pool, thread).publish(Lane.ITEMS, begin | (end << 32))
    r.do("fence seq_cst")  # A worker now either sees its share or is seen to be asleep.
    for thread in r.range(1, threads):
        _wake(r, pool, _lane(pool, thread))
    done = r.variables(r.invoke("strop_drain", pool.address, 0, 0))
    _steal(r, pool, r.full(0), threads, done)
    pool.update(Pool.REMAINING, "sub", done[0])
    _wait_until(r, pool, _lane(pool, 0), lambda: pool.read(Pool.REMAINING) == 0)
    status = pool[Pool.STATUS]
    pool.publish(Pool.IS_BUSY, 0)
    return status


def pool_routines(architecture: str) -> list[Routine]:
    return [_drain(architecture), _work(architecture), _close(architecture)]
