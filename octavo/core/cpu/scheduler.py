"""The compiled side of the thread pool: threads walk a table of steps and claim each step's tasks.

Each thread starts on its own share of a step, so it reads memory in one run and knows what it will read next.
Then it helps with the others' shares. A step ends when its tasks are done, whoever did them, so the caller
alone can finish a table: a worker that is asleep, descheduled or missing costs time and nothing else. All of
this runs without the GIL.
"""

from numba import int64, uint8

from octavo.core.arithmetic import ceil_div
from octavo.core.cpu.jit import function, inline
from octavo.core.cpu.pointers import (
    Pointer,
    address_of,
    atomic_add,
    atomic_load,
    atomic_replace,
    atomic_swap,
    call_address,
    cast,
    pause,
    prefetch,
)

LINE = 8  # words in a cache line: a step, or a thread's seat, has one to itself

# A step.
KERNEL, ARGS, TASKS, LEAST, MOST, STREAM, TASK_BYTES, DONE = range(8)
# The line after the last step has a null KERNEL.
# The board that a pool shares: two lines, the guesses, then a seat for each thread, the caller's first.
TABLE, EPOCH, STOP, WORKERS, ACQUIRE, RELEASE, YIELD, GUESS = range(8)
INSIDE = LINE  # workers that may be reading a table
TAKEN = LINE + 1  # whether a caller has the pool
GUESSES = 2 * LINE
GUESS_BITS = 12
SEATS = GUESSES + (LINE << GUESS_BITS)
ASLEEP, LOCK, CURSOR = range(3)

STEP_SPAN = 1 << 40  # a cursor is STEP_SPAN * step + task, so it never goes back while a table runs
WARM_BYTES = 128 << 10  # of the coming weights, which a waiting thread fetches: a part of any L2
PAUSES = 2000  # 20 to 100 us of spinning before a waiting thread starts to offer its core
YIELDS = 600  # about 200 us more before an idle worker sleeps: longer than the gap between two tokens


@inline
def _relax(board: Pointer, spins: int) -> None:
    if spins < PAUSES:
        pause()
    else:
        call_address(board[YIELD], (0,))


@inline
def _shares(step: Pointer, threads: int) -> int:
    return min(ceil_div(step[TASKS], max(step[LEAST], 1)), threads)


@inline
def _next_stream(step: Pointer) -> Pointer:
    """The first step from this one on that streams, or else the closing line."""
    while step[KERNEL] and not step[STREAM]:
        step = step + LINE
    return step


@inline
def _first_bytes(step: Pointer, me: int, threads: int) -> tuple[int, int]:
    """The addresses that a thread will stream first in a step."""
    shares = max(_shares(step, threads), 1)
    start = step[STREAM] + step[TASKS] * me // shares * step[TASK_BYTES]
    return start, start + min(step[TASKS] // shares * step[TASK_BYTES], WARM_BYTES if me < shares else 0)


@inline
def _fetch(start: int) -> int:
    for line in range(0, 256, 64):
        prefetch(cast(start, uint8) + line)
    return start + 256


@inline
def _drain(step: Pointer, origin: int, cursor: Pointer, start: int, stop: int, scratch: int) -> None:
    """Do what is unclaimed of the tasks start..stop-1, in ever shorter runs, so that all finish together."""
    done = 0
    seen = atomic_load(cursor)
    while seen < origin + stop:
        first = max(seen - origin, start)
        last = min(first + min(max((stop - first) // 2, step[LEAST]), step[MOST]), stop)
        if atomic_replace(cursor, seen, origin + last):
            call_address(step[KERNEL], (step[ARGS], first, last, scratch))
            done += last - first
        seen = atomic_load(cursor)
    if done:
        atomic_add(step + DONE, done)


@function
def _walk(board: Pointer, table: int, me: int, scratch: int) -> None:
    step = cast(table, int64)
    origin = 0
    threads = board[WORKERS] + 1
    coming = step  # the next step that streams
    warm = cold = 0  # the addresses still to fetch for it
    while step[KERNEL]:
        tasks = step[TASKS]
        shares = _shares(step, threads)
        for i in range(me, me + shares if me < shares else 0):
            if i > me and atomic_load(step + DONE) == tasks:
                break
            share = i - shares if i >= shares else i
            cursor = board + (SEATS + share * LINE + CURSOR)
            _drain(step, origin, cursor, tasks * share // shares, tasks * (share + 1) // shares, scratch)
        if address_of(coming) == address_of(step):
            coming = _next_stream(step + LINE)
            warm, cold = _first_bytes(coming, me, threads)
        spins = 0
        while atomic_load(step + DONE) < tasks:
            if warm < cold:
                warm = _fetch(warm)
            else:
                _relax(board, spins)
                spins += 1
        step = step + LINE
        origin = origin + STEP_SPAN


@inline
def _wake(board: Pointer) -> None:
    atomic_add(board + EPOCH, 1)
    for worker in range(1, board[WORKERS] + 1):
        seat = board + (SEATS + worker * LINE)
        if atomic_load(seat + ASLEEP) and atomic_swap(seat + ASLEEP, 0):
            call_address(board[RELEASE], (seat[LOCK],))


@inline
def _rewind(step: Pointer) -> None:
    """Mark every step as not begun."""
    while step[KERNEL]:
        step[DONE] = 0
        step = step + LINE


@inline
def _learn(board: Pointer, step: Pointer) -> None:
    """Note that this step followed the last table's, and guess that the same will follow it as before.

    A decode loop in Python goes through its weights in one order, so workers can fetch the next while the
    interpreter runs. A wrong guess costs nothing but that fetch: a prefetch never faults.
    """
    if step[KERNEL]:
        for field in range(TASKS, DONE):
            board[GUESSES + board[GUESS] + field] = step[field]
        board[GUESS] = (step[STREAM] * 0x1E3779B97F4A7C15 >> 48) % (1 << GUESS_BITS) * LINE


def lead(board_address: int, table: int, scratch: int) -> None:
    """Run a table, alone if the board is null or taken. Returns once no worker can still be reading it."""
    board = cast(board_address, int64)
    step = cast(table, int64)
    _rewind(step)
    if not board_address or atomic_swap(board + TAKEN, 1):
        while step[KERNEL]:
            if step[TASKS]:
                call_address(step[KERNEL], (step[ARGS], 0, step[TASKS], scratch))
            step = step + LINE
        return
    for thread in range(board[WORKERS] + 1):
        board[SEATS + thread * LINE + CURSOR] = 0
    _learn(board, _next_stream(step))
    atomic_swap(board + TABLE, table)
    _wake(board)
    _walk(board, table, 0, scratch)
    atomic_swap(board + TABLE, 0)
    spins = 0
    while atomic_load(board + INSIDE):
        _relax(board, spins)
        spins += 1
    atomic_swap(board + TAKEN, 0)


def dismiss(board_address: int) -> None:
    """Make every worker return from `serve`."""
    board = cast(board_address, int64)
    atomic_swap(board + STOP, 1)
    _wake(board)


def serve(board_address: int, worker: int, scratch: int) -> None:
    """A worker's life: join each table that is posted, until STOP is set."""
    board = cast(board_address, int64)
    seat = board + (SEATS + worker * LINE)
    seen = spins = warm = cold = 0
    while not atomic_load(board + STOP):
        epoch = atomic_load(board + EPOCH)
        if epoch != seen:
            seen = epoch
            spins = 0
            atomic_add(board + INSIDE, 1)
            table = atomic_load(board + TABLE)
            if table:
                _walk(board, table, worker, scratch)
            atomic_add(board + INSIDE, -1)
            warm, cold = _first_bytes(board + (GUESSES + board[GUESS]), worker, board[WORKERS] + 1)
        elif warm < cold:
            warm = _fetch(warm)
        elif spins < PAUSES + YIELDS:
            _relax(board, spins)
            spins += 1
        else:
            # Whoever clears ASLEEP decides: if the leader did, it releases the lock, and that must be taken.
            atomic_swap(seat + ASLEEP, 1)
            posted = atomic_load(board + EPOCH) != seen or atomic_load(board + STOP)
            if not posted or atomic_swap(seat + ASLEEP, 0) == 0:
                call_address(board[ACQUIRE], (seat[LOCK], 1))
            spins = 0
