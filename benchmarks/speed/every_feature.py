"""Time every feature beside its fastest peer: python -m benchmarks.speed.every_feature [NAME ...].

It prints a Markdown table. Memory is the most that our call adds to the process, or a command's whole.
"""

import sys
import threading
import time
import warnings
from contextlib import suppress

import psutil

from benchmarks.speed import cases


def measure(call):
    """Seconds, added bytes, and the result. A quick call is repeated, and its median taken."""
    process, done, times = psutil.Process(), threading.Event(), []
    sizes = [process.memory_info().rss]

    def watch():
        while not done.wait(0.05):
            with suppress(psutil.Error):
                sizes.append(sum(each.memory_info().rss for each in (process, *process.children())))

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        while not times or (sum(times) < 1.5 and len(times) < 5):
            start = time.perf_counter()
            result = call()
            times.append(time.perf_counter() - start)
    finally:
        done.set()
        watcher.join()
    return sorted(times)[len(times) // 2], max(sizes) - sizes[0], result


def report(case):
    ours = case.ours if isinstance(case.ours, dict) else {"": case.ours}
    found = [measure(call) for call in ours.values()]
    cells = [case.feature, case.size, " / ".join(f"{seconds:.3g}" for seconds, _, _ in found), "", "", ""]
    if case.peer is not None:
        seconds, _, result = measure(case.peer)
        seconds *= case.peer_scale
        cells[3:] = case.peer_name, f"{seconds:.3g}", " / ".join(f"{seconds / own[0]:.3g}" for own in found)
        if case.check is not None:
            notes = [case.check(own[2], result) for own in found]
            print(case.feature, case.size, *notes, file=sys.stderr)
    print("|", " | ".join([*cells, f"{max(own[1] for own in found) / 1e9:.1f}"]), "|", flush=True)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    print(
        "| Feature | Input | Ours, s | Peer | Peer, s | Ratio | Memory, GB |\n|---|---|---|---|---|---|---|"
    )
    for name in sys.argv[1:] or cases.GROUPS:
        for case in cases.GROUPS[name]():
            report(case)
