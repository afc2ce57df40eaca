"""The far end of a `Process`: answers calls until it is told to leave."""

import gc
import importlib
import os
import sys
import traceback
from multiprocessing.connection import Connection


def main() -> None:
    descriptor, *cores = map(int, sys.argv[1:])
    os.sched_setaffinity(0, cores)
    os.set_inheritable(descriptor, False)
    with Connection(descriptor) as harness:
        while request := harness.recv():
            module, name, args, kwargs = request
            try:
                harness.send((True, getattr(importlib.import_module(module), name)(*args, **kwargs)))
            except Exception:
                harness.send((False, traceback.format_exc()))
    gc.collect()


if __name__ == "__main__":
    main()
