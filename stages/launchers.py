"""What the program that started this process says of the ranks."""

from __future__ import annotations

import os
import sys
from pathlib import Path
from typing import Any, NamedTuple

from shardline.sources.errors import UsageError


class Launcher(NamedTuple):
    """The names of a launcher's variables. `scheduler` is set for one that starts any program, not only torch's."""

    rank: str
    world_size: str
    on_node: str
    scheduler: str | None = None


# SLURM's are those of a step: a batch script that merely asked for many tasks, and runs one Python, has
# SLURM_NTASKS too.
_TORCH = Launcher("RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")
_OPEN_MPI = Launcher("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "Open MPI")
_PMI = Launcher("PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS", "MPI")
_SLURM = Launcher("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_STEP_TASKS_PER_NODE", "SLURM")

_SHELLS = {"sh", "bash", "zsh", "dash", "ksh", "csh", "tcsh", "fish"}


def distributed() -> Any:
    """`torch.distributed` if this process has initialised it, else None."""
    module = sys.modules.get("torch.distributed")
    return module if module and module.is_available() and module.is_initialized() else None


def _number(name: str) -> int | None:
    """The variable's value. SLURM writes "8(x4),6" for nodes of unequal size, and the first counts."""
    try:
        return int(os.environ[name].split("(")[0].split(",")[0]) if os.environ.get(name) else None
    except ValueError:
        raise UsageError(f"The environment variable {name} is {os.environ[name]!r}, not a number.") from None


def _in_interactive_shell() -> bool:
    """Whether srun's first task is a shell that someone types in, so that no other task runs this program.

    The job's name and SLURM_PTY_PORT alone do not tell: an `srun` that is typed in that shell inherits them.
    """
    if _number(_SLURM.rank) != 0 or "SLURM_PTY_PORT" not in os.environ:
        return False
    try:
        command = Path(f"/proc/{os.environ['SLURM_TASK_PID']}/cmdline").read_text(errors="replace")
    except (KeyError, OSError) as error:  # In a container the task may be out of sight. The rank then warns.
        return isinstance(error, KeyError)
    program, *arguments = command.rstrip("\0").split("\0")
    return Path(program).name.lstrip("-") in _SHELLS and all(word.startswith("-") for word in arguments)


def _launchers() -> list[Launcher]:
    if not _in_interactive_shell():
        return [_TORCH, _OPEN_MPI, _PMI, _SLURM]
    # srun sets PMI's rank and size as well, but only an mpirun in the shell sets the third.
    return [_TORCH, _OPEN_MPI, *[_PMI] * (_PMI.on_node in os.environ)]


def launched() -> tuple[int, int, Launcher | None]:
    """The rank and the world size in the environment, and whose they are."""
    for launcher in _launchers():
        if os.environ.get(launcher.rank) and os.environ.get(launcher.world_size):
            return _number(launcher.rank) or 0, _number(launcher.world_size) or 0, launcher
    return 0, 1, None


def all_ranks() -> int:
    """How many ranks there are, whether or not they share the data."""
    return distributed().get_world_size() if distributed() else _number(_TORCH.world_size) or launched()[1]


def ranks_on_node() -> tuple[int, Launcher] | None:
    """How many ranks run on this machine, and which launcher says so.

    One that counts other processes is passed over, as srun is when its one task starts the ranks itself.
    """
    for launcher in _launchers():
        count = _number(launcher.on_node)
        if count and (launcher is _TORCH or _number(launcher.world_size) in (None, all_ranks())):
            return count, launcher
    return None


def likely_ranks_on_node() -> int:
    """An estimate for launchers that do not say, such as Lightning's and `torch.multiprocessing.spawn`."""
    import torch

    ranks, local, node = all_ranks(), _number("LOCAL_RANK"), _number("NODE_RANK")
    if ranks == 1 or os.environ.get("MASTER_ADDR") in ("localhost", "127.0.0.1", "::1"):
        return ranks
    if node and local is not None and distributed():  # The nodes before this one are as large as it is.
        return max(int(distributed().get_rank() - local) // node, local + 1)
    if local is None and "MASTER_ADDR" in os.environ:  # One process to a container.
        return 1
    return max(min(ranks, torch.cuda.device_count() or ranks), (local or 0) + 1)
