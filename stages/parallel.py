"""Running the per-sample stages on several cores."""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from shardline.sources.cores import allowed_cores, quota
from shardline.sources.errors import UsageError
from shardline.stages.base.arguments import check_choice, check_count, check_function
from shardline.stages.base.stage import PipelineStage
from shardline.stages.launchers import likely_ranks_on_node, ranks_on_node


@dataclass(frozen=True, eq=False, repr=False)
class Parallel(PipelineStage):
    """Run the per-sample stages before this one in an ordered pool. See `Pipeline.parallel`."""

    workers: int | None = None
    mode: Literal["auto", "threads", "processes", "ray"] = "auto"
    init: Callable[[], object] | Callable[[int], object] | None = None
    prefetch: int = 2

    def __post_init__(self) -> None:
        check_count("The number of workers", self.workers or 0, 0)
        check_count("prefetch", self.prefetch)
        check_choice("mode", self.mode, ("auto", "threads", "processes", "ray"))
        if self.mode == "ray" and self.workers is None:
            raise UsageError('Say how many workers each rank is to have on the cluster: parallel(32, mode="ray").')
        check_function("init", self.init or print)

    def signature(self) -> None:
        return None

    def initialise(self, worker: int) -> None:
        """Call `init` in a new worker, with the worker's number if it requires an argument."""
        if self.init is not None:
            init: Callable[..., object] = self.init
            try:
                inspect.signature(init).bind()
            except TypeError:
                init(worker)
                return
            except ValueError:
                pass  # A built-in function need not have a signature.
            init()


def usable_cores(cgroups: Path = Path("/sys/fs/cgroup"), own: Path = Path("/proc/self/cgroup")) -> int:
    """The cores that this rank really has: by affinity, the cgroup's quota and the ranks on its node."""
    import torch.utils.data

    machine, allowed = os.cpu_count() or 1, allowed_cores()
    ranks, launcher = ranks_on_node() or (likely_ranks_on_node(), None)
    # srun and mpirun can bind each rank to cores of its own; other launchers' ranks inherit one set.
    bound = allowed * ranks <= machine and launcher and launcher.scheduler
    cores = min(allowed / (1 if bound else ranks), quota(cgroups, own) / ranks)
    loader = torch.utils.data.get_worker_info()
    return max(round(cores / (loader.num_workers if loader else 1)), 1)
