"""Calls the C modules in a folder with only the standard library, so that any Python can, even an emulated one.

Arguments: the folder, and a number of threads, each of which makes all the calls. Standard input has a pickled list
of (module, function, arguments). Standard output gets whether the GIL is on, and each thread's results.
"""

import importlib.util
import math
import os
import pickle
import sys
import threading
from pathlib import Path


def load(path):
    spec = importlib.util.spec_from_file_location(path.name.split(".")[0], path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def filled(value, written):
    """Makes the arguments that cannot be pickled, or are written to. Those come as {"make": kind, ...}."""
    if isinstance(value, tuple):
        return tuple(filled(item, written) for item in value)
    if not isinstance(value, dict) or "make" not in value:
        return value
    if value["make"] == "empty":
        return lambda count, size: bytearray(count * size)
    if value["make"] == "descriptor":
        return os.open(value["path"], os.O_RDONLY)
    size = math.prod(value["shape"]) * (4 if value["make"] == "f" else 1)
    written.append(bytearray(value.get("start", size)))
    return memoryview(written[-1]).cast(value["make"], value["shape"])


def call_all(modules, calls, results, barrier):
    barrier.wait()
    for module, function, arguments in calls:
        written = []
        results.append((getattr(modules[module], function)(*filled(arguments, written)), written))


if __name__ == "__main__":
    modules = {module.__name__: module for module in map(load, Path(sys.argv[1]).rglob("*.so"))}
    calls, results = pickle.load(sys.stdin.buffer), [[] for _ in range(int(sys.argv[2]))]
    assert {module for module, _, _ in calls} == set(modules), "every module must be called"
    barrier = threading.Barrier(len(results))
    threads = [threading.Thread(target=call_all, args=(modules, calls, own, barrier)) for own in results]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    pickle.dump((getattr(sys, "_is_gil_enabled", lambda: True)(), results), sys.stdout.buffer, protocol=5)
