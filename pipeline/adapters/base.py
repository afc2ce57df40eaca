"""Finding a framework among the callers, and checking that it is as its adapter expects."""

from __future__ import annotations

import pkgutil
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import FrameType
from typing import Any, ClassVar
from weakref import WeakKeyDictionary

from shardline.engine.progress import Progress
from shardline.engine.state import State
from shardline.sources.errors import UsageError
from shardline.stages.base.arguments import brief

USE_DIRECTLY = (
    "Leave out the DataLoader and iterate over the pipeline itself, with .batched(n), .parallel() and .to_device(). "
    "For transformers' Trainer, use sl.trainers.HFTrainer."
)

held: WeakKeyDictionary[Progress, State | str] = WeakKeyDictionary()
"""While a framework holds items that the training step has not had: the step's state, or who holds them."""

_LOADERS = ("torch.utils.data.dataloader", "torchdata.stateful_dataloader.stateful_dataloader")


class Callers:
    """The functions on the call stack, the nearest first."""

    def __init__(self) -> None:
        self._frames: dict[tuple[str, str], FrameType] = {}
        frame: FrameType | None = sys._getframe(1)
        while frame is not None:
            if not (module := str(frame.f_globals.get("__name__"))).startswith("shardline."):
                self._frames.setdefault((module, frame.f_code.co_name), frame)
            frame = frame.f_back

    def include(self, package: str) -> bool:
        """Whether any of them belongs to `package`."""
        return any(f"{module}.".startswith(f"{package}.") for module, _ in self._frames)

    def object_of(self, modules: Sequence[str], *methods: str) -> Any:
        """The `self` of the nearest call of one of these methods, or None."""
        calls = (frame for (module, name), frame in self._frames.items() if module in modules and name in methods)
        return next((frame.f_locals.get("self") for frame in calls), None)

    def locals_of(self, module: str, function: str) -> Mapping[str, Any]:
        """The variables of the nearest call of a function, or none."""
        return frame.f_locals if (frame := self._frames.get((module, function))) else {}

    @property
    def loader(self) -> Any:
        """The DataLoader that is asking for a pass or for the length, or None."""
        return self.object_of(_LOADERS, "__iter__", "__len__")


class Adapter:
    """Suits a pipeline to one call by one framework. Each hook may raise, and by default does nothing.

    Attributes:
        packages: The framework's names.
        relies_on: What the adapter looks for on the stack or calls, by the module within the package.
        needs_loader: If so, a framework that has changed is a fault only where a DataLoader is in between.
    """

    packages: ClassVar[tuple[str, ...]]
    relies_on: ClassVar[Mapping[str, Sequence[str]]]
    needs_loader: ClassVar[bool] = True

    def __init__(self, package: str, callers: Callers) -> None:
        self.package, self.callers = package, callers
        wanted = [f"{package}.{module}:{name}" for module, names in self.relies_on.items() for name in names]
        for name in wanted if not self.needs_loader or any(map(callers.include, _LOADERS)) else ():
            try:
                pkgutil.resolve_name(name)
            except (ImportError, AttributeError) as error:
                raise self._changed(name.replace(":", ".")) from error

    def caller(self, module: str, method: str) -> Any:
        """The framework's object whose `method` is on the stack, or None."""
        return self.callers.object_of([f"{self.package}.{module}"], method)

    @contextmanager
    def relying(self) -> Iterator[None]:
        """For code that reads the attributes of the framework's objects."""
        try:
            yield
        except AttributeError as error:
            raise self._changed(f"the attribute {brief(error.name)} of {type(error.obj).__name__}") from error

    def _changed(self, what: str) -> UsageError:
        version = getattr(sys.modules[self.package.partition(".")[0]], "__version__", "")
        return UsageError(
            f"shardline's adapter for {self.package} relies on {what}, which version {version} lacks. Without it, "
            f"samples could be lost in silence. Upgrade shardline, or install an earlier {self.package}."
        )

    def iterate(self, progress: Progress) -> Iterator[Any] | None:
        """A pass is asked for. Gives it, if it must be a special one."""
        return None

    def set_epoch(self, progress: Progress, epoch: int) -> bool:
        """An epoch is to be set. Says whether the adapter has done that."""
        return False

    def before_length(self, progress: Progress) -> None:
        """The length is asked for, in the training process."""

    def check_length(self, length: int, total: int | None, ranks: int) -> None:
        """This rank's length is about to be given. `total` is that of all ranks."""


def forget_other_epoch(progress: Progress, epoch: int) -> None:
    """What a framework holds of another epoch is no longer the training step's state."""
    if isinstance(step := held.get(progress), State) and step.epoch != epoch:
        del held[progress]


def check_batches_fit_length(loader: Any, length: int) -> None:
    """For a framework that stops at `len(loader)`: raise if the loader's workers would make more batches."""
    size, workers = (getattr(loader, name, None) or 1 for name in ("batch_size", "num_workers"))
    batches = sum(-(-len(range(worker, length, workers)) // size) for worker in range(workers))
    if size > 1 and not loader.drop_last and batches > (claimed := -(-length // size)):
        raise UsageError(
            f"The DataLoader's {workers} workers each make a last batch of their own, {batches} batches in all, "
            f"but its len() is {claimed} and the trainer stops there, so samples would be lost. Batch in the "
            f"pipeline, with .batched({size}), and pass batch_size=None. Or: {USE_DIRECTLY}"
        )
