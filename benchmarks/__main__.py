"""The command line."""

from __future__ import annotations

import argparse
import sys
import time
import traceback
from pathlib import Path

from benchmarks.contenders import CONTENDERS
from benchmarks.harness.bench import Bench
from benchmarks.harness.environments import HOME, NotRun
from benchmarks.harness.results import Table, save
from benchmarks.suites import discover


def parse(suites: dict[str, str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description="Measure shardline beside its rivals. Run it on an otherwise idle machine.",
        epilog="suites:\n" + "\n".join(f"  {name:12} {summary}" for name, summary in suites.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("--only", metavar="SUITE[,..]", help="run these suites, in this order")
    add("--contenders", metavar="NAME[,..]", help=f"of: {', '.join(CONTENDERS)}")
    add("--rounds", type=int, help="measurements of each contender (default 3)")
    add("--quick", action="store_true", help="tiny sizes, one round, no trials: a check, not a measurement")
    add("--prepare", action="store_true", help="make the environments and data, and measure nothing")
    add("--retune", action="store_true", help="find the best worker counts again")
    add("--photos", type=Path, metavar="DIR", help="use the JPEG files under this folder")
    add("--out", type=Path, metavar="FILE", help="results to write or update (default .bench/results.json)")
    args = parser.parse_args()
    for option, known in (("only", suites), ("contenders", CONTENDERS)):
        given = getattr(args, option)
        names = given.split(",") if given else list(known)
        if unknown := [name for name in names if name not in known]:
            parser.error(f"--{option}: there is no {unknown[0]!r}. Choose from {', '.join(known)}.")
        setattr(args, option, names)
    if args.rounds is None:
        args.rounds = 1 if args.quick else 3
    if args.rounds < 1:
        parser.error("--rounds must be at least 1.")
    if args.photos and not args.photos.is_dir():
        parser.error(f"--photos: {args.photos} is not a folder.")
    if sys.platform != "linux":
        parser.error("The benchmarks need Linux, for core affinity and proportional memory.")
    return args


def main() -> int:
    """Returns 1 if a suite or a contender failed. A missed target is a result, not a failure."""
    suites = discover()
    args = parse({name: (suite.__doc__ or "").partition("\n")[0] for name, suite in suites.items()})
    out = args.out or HOME / ("results-quick.json" if args.quick else "results.json")
    bench = Bench(args.contenders, args.rounds, args.quick, args.photos, args.retune)
    failed = []
    for name in args.only:
        start = time.perf_counter()
        try:
            if args.prepare:
                getattr(suites[name], "prepare", lambda _: None)(bench)
            else:
                for table in suites[name].run(bench):
                    print(table.render(), flush=True)
                    save(out, table, bench.conditions())
                    failed += [f"{table.name}/{line.name}" for line in table.lines if line.failed]
        except NotRun as reason:
            table = Table(name, name, "")
            table.skip(name, str(reason))
            print(table.render(), flush=True)
        except Exception:  # one broken suite must not cost the others their results
            traceback.print_exc()
            failed.append(name)
        print(f"[{name}: {time.perf_counter() - start:.0f} s]", file=sys.stderr)
    if not args.prepare:
        print(f"\nResults: {out}" + (" (--quick: these figures mean nothing)" if args.quick else ""))
    if failed:
        print(f"Failed: {', '.join(failed)}", file=sys.stderr)
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
