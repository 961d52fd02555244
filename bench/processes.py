"""What the benchmarks run in processes of their own: `python -m bench.processes FOLDER RANKS`."""

import json
import re
import sys
import time
from pathlib import Path


def peak_megabytes():
    """This process's own. `getrusage` would also count the parent that it was forked from."""
    return int(re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / 1e6


def decode_on_request(folder, ranks):
    """Load a model, then decode a few tokens for each line that comes in, and report the rate."""
    import octavo as ov

    model = ov.load_model(folder, tensor_parallel=ranks)
    tokens = model.stream([1, 2, 3, 4], 1000, stop_at_eos=False, speculate=False)
    leader, wake = True, lambda go: go
    if ranks > 1:
        from octavo.parallel.group import world

        leader, wake = world().index == 0, lambda go: world().exchange(go)[0]
    while wake(leader and bool(sys.stdin.readline())):
        next(tokens)
        start = time.perf_counter()
        for _ in range(6):
            next(tokens)
        rate = 6 / (time.perf_counter() - start)
        peak = max(world().exchange(peak_megabytes())) if ranks > 1 else peak_megabytes()
        if leader:
            print(json.dumps([rate, peak]), flush=True)


if __name__ == "__main__":
    decode_on_request(sys.argv[1], int(sys.argv[2]))
