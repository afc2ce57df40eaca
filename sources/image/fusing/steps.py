"""What the readers of a transform's steps share. They import no library: a step is known by its class's name."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from numbers import Real
from typing import Any, Literal, NamedTuple, TypeVar

from shardline.sources.codecs.stacks import Scaling
from shardline.sources.image import operations
from shardline.sources.image.operations import BORDERS, MOST_CHOICES, Border, Filter, Operation, Sampling, Shape

_PILLOW_FILTERS = {0: "nearest", 2: "bilinear", 3: "bicubic"}
_HOOKS = ("_forward_hooks", "_forward_pre_hooks")


class Unknown(Exception):
    """A step must run as it is. The message says why."""


class Held(NamedTuple):
    """What the original transform holds between two steps: a PIL image, or a tensor of bytes or of floats.

    Attributes:
        scaling: What has been done to the bytes, if they are floats by now.
        typed: Whether a tensor is a `tv_tensors.Image`.
        erased: Whether floats may have been erased, which nothing but normalising may follow.
        mask_dtype: What masks have been converted to, if they have.
    """

    kind: Literal["pil", "bytes", "floats"]
    channels: int = 3
    scaling: Scaling | None = None
    typed: bool = False
    erased: bool = False
    mask_dtype: Any = None

    @property
    def torch(self) -> bool:
        """Whether torchvision would use its kernels for tensors."""
        return self.kind != "pil"


class Step:
    """A view of one step that notes which of its options were read, so that an unread one is noticed."""

    def __init__(self, original: Any, held: Held) -> None:
        self.original, self.held, self._read = original, held, {"training"}

    def __getattr__(self, name: str) -> Any:
        self._read.add(name)
        try:
            return getattr(self.original, name)
        except AttributeError:
            raise Unknown(f"it has no {name}, as the known versions do") from None

    def get(self, name: str, default: Any = None) -> Any:
        """An option that only some versions have."""
        self._read.add(name)
        return getattr(self.original, name, default)

    def ignore(self, *names: str) -> None:
        """Note options that have no effect on the result."""
        self._read.update(names)

    def check_all_read(self) -> None:
        """Raise `Unknown` for an option that the reader did not look at."""
        for name, value in getattr(self.original, "__dict__", {}).items():
            if name in _HOOKS and value:
                raise Unknown("it has hooks")
            if name not in self._read and (callable(value) or not name.startswith("_")):
                raise Unknown(f"its option {name} is not known")

    @property
    def is_v2(self) -> bool:
        """Whether it is of torchvision's second API."""
        return name_of(self.original).startswith("v2.")

    def filter(self, interpolation: Any, antialias: Any = True) -> Filter:
        """How it resizes. Pillow always antialiases."""
        name = getattr(interpolation, "value", interpolation)
        name = _PILLOW_FILTERS.get(name, name)
        if name in ("nearest", "nearest-exact") and self.held.torch:
            return Filter.TORCH_CORNER if name == "nearest" else Filter.TORCH_NEAREST
        if name not in ("nearest", "nearest-exact", "bilinear", "bicubic") or antialias not in (True, False, None):
            raise Unknown(f"it interpolates by {getattr(interpolation, 'name', interpolation)}")
        return Filter.named(name.removesuffix("-exact"), bool(antialias) or not self.held.torch)

    def _fills(self, fill: Any) -> tuple[Any, float]:
        """The fill of the image and that of masks, which only the second API has."""
        if not isinstance(fill, Mapping):
            return fill, float(fill) if self.is_v2 and isinstance(fill, Real) else 0
        image, mask = self.by_type(fill)
        return image, (mask[0] if isinstance(mask, Sequence) else mask) or 0

    def by_type(self, option: Mapping[Any, Any]) -> tuple[Any, Any]:
        """Of an option with a value for each type of input, the image's and that of masks."""
        named = {key if isinstance(key, str) else name_of(key): value for key, value in option.items()}
        own = "PIL.Image" if not self.held.torch else "tv_tensors.Image" if self.held.typed else "torch.Tensor"
        return named.get(own, named.get("others")), named.get("tv_tensors.Mask", named.get("others"))

    def border(self, fill: Any = 0, mode: str = "constant") -> Border:
        """What its padding shows."""
        image, mask = self._fills(fill)
        values = three(image or 0, self.held.channels)
        if mode not in BORDERS or not all(0 <= value <= 255 for value in values):
            raise Unknown(f"it pads by {mode!r} with {image!r}")
        if self.held.kind == "floats" and any(values):
            raise Unknown("it fills floats")
        return Border(BORDERS.index(mode), int(values[0]), int(values[1]), int(values[2]), mask)

    def sampling(self, interpolation: Any, fill: Any) -> Sampling:
        """How its affine transforms read pixels."""
        how, torch = self.filter(interpolation), self.held.torch
        if torch and how not in (Filter.LINEAR, Filter.TORCH_CORNER):
            raise Unknown("torchvision does not interpolate tensors so")
        return Sampling(how, torch, torch and self._fills(fill)[0] is not None, *self.border(fill)[1:])

    def inner(self, originals: Any) -> list[Operation]:
        """The operations of the steps that it holds."""
        found = []
        for original in originals:
            try:
                result = read(original, self.held)
            except Unknown as reason:
                raise Unknown(f"it holds {shown(original)}: {reason}") from None
            if result[1]._replace(erased=self.held.erased) != self.held:
                raise Unknown(f"it holds {shown(original)}, which changes the image's type")
            found.append(result[0])
        return found


Reader = Callable[[Step], Operation | Held | tuple[Operation, Held]]
"""Gives what a step does to the pixels, what is held after it, or both."""
_Reader = TypeVar("_Reader", bound=Reader)
_READERS: dict[str, Reader] = {}


def reads(*names: str) -> Callable[[_Reader], _Reader]:
    """Registers a reader. A name without a library stands for both of torchvision's APIs."""

    def register(reader: _Reader) -> _Reader:
        for name in names:
            _READERS.update(dict.fromkeys([name] if "." in name else [f"v1.{name}", f"v2.{name}"], reader))
        return reader

    return register


def name_of(original: Any) -> str:
    """The library and the name of a class, a function, or an object's own class. A subclass has another."""
    named = original if hasattr(original, "__qualname__") else type(original)
    module = str(getattr(named, "__module__", ""))
    places = {"torchvision.transforms.v2": "v2", "torchvision.transforms": "v1", "torchvision.tv_tensors": "tv_tensors"}
    library = next((short for long, short in places.items() if module.startswith(long + ".")), module.split(".")[0])
    return f"{library}.{named.__qualname__}"


def shown(original: Any) -> str:
    """A step's name, for a message. Its `repr` might show anything."""
    return name_of(original).rpartition(".")[2]


def read(original: Any, held: Held) -> tuple[Operation, Held]:
    """What a step does to the pixels, and what is held after it. Raises `Unknown`."""
    if (reader := _READERS.get(name_of(original))) is None or isinstance(original, type):
        base = next((kind for kind in type(original).__mro__[1:] if name_of(kind) in _READERS), None)
        raise Unknown(f"it is a subclass of {base.__name__}" if base else "it is not known")
    step = Step(original, held)
    try:
        result = reader(step)
        if isinstance(result, Held):
            result = operations.sequence(), result
        operation, after = (result, held) if isinstance(result, Operation) else result
        operation.program()
    except (TypeError, ValueError, LookupError, ArithmeticError, AttributeError) as error:
        raise Unknown(f"its options are not of the known form ({error})") from None
    step.check_all_read()
    return operation, _checked(operation, held, after)


def _checked(operation: Operation, before: Held, after: Held) -> Held:
    """The C code works on RGB bytes. It stands in for work on floats or on grey only where that is the same."""
    kinds = {leaf.kind for leaf in operation.leaves()}
    if before.channels == 1 and before.torch and kinds & {"contrast", "saturation", "hue", "grey"}:
        raise Unknown("it changes the colours of a grey tensor")
    if before.scaling is None or not kinds:
        return after
    if kinds == {"erase"}:
        return after._replace(erased=True)
    if before.erased:
        raise Unknown("it follows erasing")
    for leaf in operation.leaves():
        if leaf.kind in ("resized_crop", "resize", "fit", "keep_ratio"):
            same = leaf.values[2] not in (Filter.CUBIC, Filter.SHARP_CUBIC)  # Floats keep what overshoots.
        elif leaf.kind in ("window", "pad", "pad_up_to"):
            unpadded = leaf.kind == "window" and not leaf.values[3]
            same = unpadded or bool(leaf.values[-len(Border._fields)]) or not any(before.scaling.shift)
        else:
            same = leaf.kind in ("flip_x", "flip_y")
        if not same:
            raise Unknown("it works on floats. Put it before the conversion")
    return after


def choice(parts: Sequence[Operation], weights: Any = None, times: int = 1, again: bool = True) -> Operation:
    """`operations.choice`, with a user's values checked."""
    weights = [1.0] * len(parts) if weights is None else [float(weight) for weight in weights]
    if not 0 < len(parts) == len(weights) <= MOST_CHOICES or min(weights) < 0 or not 0 < sum(weights) < math.inf:
        raise Unknown(f"it chooses among {len(parts)} steps by weights that do not fit")
    return operations.choice(parts, weights, times, again)


def three(value: Any, channels: int = 3) -> tuple[float, float, float]:
    """One number, or one for each channel, as three."""
    value = value.tolist() if hasattr(value, "tolist") else value
    values = [float(each) for each in (value if isinstance(value, Sequence) else [value])]
    if len(values) not in (1, channels):
        raise Unknown(f"it has {len(values)} values for {channels} channels")
    return values[0], values[len(values) // 2], values[-1]


def shape_of(size: Any) -> Shape:
    """A (height, width)."""
    height, width = size
    if height != int(height) or width != int(width) or min(height, width) < 1:
        raise Unknown(f"its size is {size!r}")
    return int(height), int(width)


def bounds(pair: Any, above: float = -math.inf) -> tuple[float, float]:
    """The least and the most, in that order."""
    low, high = map(float, pair)
    if not above < low <= high < math.inf:
        raise Unknown(f"it has the range {pair!r}")
    return low, high
