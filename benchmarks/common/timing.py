"""Time rivals in one run."""

import statistics
import time


def race(rivals, rounds):
    """Median seconds of each rival, and its last result. They take turns, so that drift hits all alike."""
    seconds, results = {name: [] for name in rivals}, {}
    for turn in range(rounds):
        for name in list(rivals)[:: -1 if turn % 2 else 1]:
            start = time.perf_counter()
            results[name] = rivals[name]()
            seconds[name].append(time.perf_counter() - start)
    return {name: statistics.median(times) for name, times in seconds.items()}, results
