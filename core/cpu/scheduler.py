"""The compiled side of the thread pool: threads walk a table of steps and claim each step's tasks.

A step ends when its tasks are done, whoever did them, so the caller alone can finish a table: a worker that
is asleep, descheduled or missing costs time and nothing else. All of this runs without the GIL.
"""

from numba import int64

from octavo.core.cpu.jit import function, inline
from octavo.core.cpu.pointers import Pointer, atomic_add, atomic_load, atomic_swap, call_address, cast, pause

LINE = 8  # words in a cache line: a step, or a worker's seat, has one to itself

# A step. A null KERNEL ends the table.
KERNEL, ARGS, TASKS, LEAST, MOST, CLAIMED, DONE = range(7)
# The board that a pool shares: two lines, then a seat for each worker.
TABLE, EPOCH, STOP, WORKERS, ACQUIRE, RELEASE, YIELD = range(7)
INSIDE = LINE
SEATS = 2 * LINE
ASLEEP, LOCK = range(2)

PAUSES = 2000  # 20 to 100 us of spinning before a waiting thread starts to offer its core
YIELDS = 600  # about 200 us more before an idle worker sleeps: longer than the gap between two tokens


@inline
def _relax(board: Pointer, spins: int) -> None:
    if spins < PAUSES:
        pause()
    else:
        call_address(board[YIELD], (0,))


@function
def _walk(board: Pointer, table: int, scratch: int) -> None:
    step = cast(table, int64)
    shares = 2 * board[WORKERS] + 1
    while step[KERNEL]:
        tasks, done = step[TASKS], 0
        claimed = atomic_load(step + CLAIMED)
        while claimed < tasks:
            # Long runs first, for the prefetchers, then ever shorter ones, so that all finish together.
            size = min(max((tasks - claimed) // shares, step[LEAST]), step[MOST])
            first = atomic_add(step + CLAIMED, size)
            claimed = min(first + size, tasks)
            if first < tasks:
                call_address(step[KERNEL], (step[ARGS], first, claimed, scratch))
                done += claimed - first
        if done:
            atomic_add(step + DONE, done)
        spins = 0
        while atomic_load(step + DONE) < tasks:
            _relax(board, spins)
            spins += 1
        step = step + LINE


@inline
def _wake(board: Pointer) -> None:
    atomic_add(board + EPOCH, 1)
    for worker in range(board[WORKERS]):
        seat = board + (SEATS + worker * LINE)
        if atomic_load(seat + ASLEEP) and atomic_swap(seat + ASLEEP, 0):
            call_address(board[RELEASE], (seat[LOCK],))


def lead(board_address: int, table: int, scratch: int) -> None:
    """Run a table with the board's workers. Returns once none of them can still be reading it."""
    board, step = cast(board_address, int64), cast(table, int64)
    while step[KERNEL]:
        step[CLAIMED] = step[DONE] = 0
        step = step + LINE
    if board[WORKERS] == 0:
        _walk(board, table, scratch)
        return
    atomic_swap(board + TABLE, table)
    _wake(board)
    _walk(board, table, scratch)
    atomic_swap(board + TABLE, 0)
    spins = 0
    while atomic_load(board + INSIDE):
        _relax(board, spins)
        spins += 1


def serve(board_address: int, worker: int, scratch: int) -> None:
    """A worker's life: join each table that is posted, until STOP is set."""
    board = cast(board_address, int64)
    seat = board + (SEATS + worker * LINE)
    seen = spins = 0
    while not atomic_load(board + STOP):
        epoch = atomic_load(board + EPOCH)
        if epoch != seen:
            seen, spins = epoch, 0
            atomic_add(board + INSIDE, 1)
            table = atomic_load(board + TABLE)
            if table:
                _walk(board, table, scratch)
            atomic_add(board + INSIDE, -1)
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
