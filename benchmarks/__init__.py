"""shardline beside its rivals: `python -m benchmarks` from the checkout, on Linux. `--help` has the options.

Layout
    suites/      what is measured, one module a suite
    contenders/  one module a loader, with a function for each recipe that it can run
    data/        the photos, the recordings and the shards
    harness/     processes, environments, timing, output checks, tables
    chart.py     the headline chart, from the results file

Environments, data, worker counts and results are kept under `.bench/`. Delete any of it to have it made anew.

Adding a suite
    Put a module in suites/. Its name is the suite's name, and the first line of its docstring describes it.
    It defines `run(bench)`, which yields `Table`s, and may define `prepare(bench)` to make data ahead.
    Import torch and shardline inside functions, so that the harness stays small:

        def count(pattern):
            import shardline as sl
            return sum(1 for _ in sl.shards(pattern))

        def run(bench):
            table = Table("count", "Samples in the small shards", "samples")
            line = table.add("shardline", [bench.call(count, bench.data.small().pattern)])
            table.require("every sample", line.median, at_least=bench.data.small().count)
            yield table

    `bench.call` runs a module-level function in a fresh process. `bench.cached(name, make)` keeps a folder
    between runs, `bench.quick` asks for tiny sizes, and `bench.rounds` says how often to measure. To compare
    loaders' throughput, describe a `Race` (harness/race.py) and yield `race.run(bench)`.
"""
