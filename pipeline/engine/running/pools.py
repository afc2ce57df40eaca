"""A pipeline's executors."""

from __future__ import annotations

from collections.abc import Sequence

from shardline.engine.planning.plan import Node, Plan
from shardline.engine.running.executors import Executor, Processes, Remote, Threads
from shardline.engine.running.on_ray import OnRay
from shardline.engine.running.program import Runner
from shardline.stages.base.buffers import BufferPool
from shardline.stages.base.stage import PipelineStage


class Executors:
    """A pipeline's executors, each started when it is first needed."""

    def __init__(self, stages: Sequence[PipelineStage]) -> None:
        self._stages, self._buffers, self._pools = stages, BufferPool(), dict[str, Threads | Remote]()

    def get(self, node: Node, plan: Plan) -> Executor:
        """The executor of a node."""
        if (parallel := node.placement.parallel) is None:
            return Executor(Runner(self._stages, self._buffers, seeds_globals=True))
        if node.pool not in self._pools:
            pool: Threads | Remote
            if node.pool == "threads":
                runner = Runner(self._stages, self._buffers, seeds_globals=False, cores=plan.workers)
                pool = Threads(plan.workers, parallel, runner)
            else:
                pool = OnRay(parallel, plan, self._buffers) if node.pool == "ray" else Processes(parallel, plan)
            try:
                pool.start()
                self._pools[node.pool] = pool
            except BaseException:
                pool.close()
                raise
        return self._pools[node.pool]

    def refresh(self) -> None:
        """Before a pass: drop workers whose copy of the user's functions is out of date."""
        for name, pool in list(self._pools.items()):
            if isinstance(pool, Remote):
                pool.pass_number += 1
                if pool.outdated():
                    self._pools.pop(name).close()

    def close(self) -> None:
        """End every thread and process."""
        while self._pools:
            self._pools.popitem()[1].close()
        self._buffers.clear()
