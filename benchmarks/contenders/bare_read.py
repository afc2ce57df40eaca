"""The limit from disk: the shards' bytes into one reused buffer."""

from collections.abc import Iterator

from benchmarks.contenders import Job, Passes


def raw(job: Job) -> Passes:
    """Yields the bytes that each read gave."""
    buffer = bytearray(1 << 20)

    def one_pass() -> Iterator[int]:
        for path in job.dataset.paths:
            with path.open("rb", buffering=0) as file:
                while count := file.readinto(buffer):
                    yield count

    return Passes(one_pass)
