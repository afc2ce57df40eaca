"""Divides a transform into stretches that the C code runs and steps that run as they are."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from shardline.sources.extras import require
from shardline.sources.hashing import derive
from shardline.sources.image.fusing import conversions, policies, timm_steps, torchvision_steps  # noqa: F401
from shardline.sources.image.fusing.steps import Held, Step, Unknown, name_of, read, shown
from shardline.sources.image.operations import Operation, sequence
from shardline.sources.image.options import ImageDecoder
from shardline.sources.image.rendering import Decoded, View, render_one
from shardline.sources.limits import Limits
from shardline.sources.scope import globals_seeded


class Stretch(NamedTuple):
    """Successive steps: known ones with their `view`, or ones that run as they are.

    Attributes:
        steps: The originals. The first stretch needs none, which spares worker processes their libraries.
        gives_pil: Whether the originals would give a PIL image.
    """

    steps: Sequence[Any]
    view: View | None = None
    gives_pil: bool = False


class Recipe(NamedTuple):
    """One transform. Its first stretch has a view, which starts from the file.

    Attributes:
        notes: Each step's name, and why it runs as it is, or "" if it is fused.
    """

    stretches: list[Stretch]
    notes: list[tuple[str, str]]
    is_random: bool
    mask_dtype: Any = None

    @property
    def view(self) -> View:
        """That of the first stretch."""
        assert self.stretches[0].view
        return self.stretches[0].view

    def go_on(self, value: Any, seed: int, limits: Limits) -> Any:
        """What the later stretches make of the first one's tensor."""
        pil, stands_for_pil = require("PIL.Image", "image"), self.stretches[0].gives_pil
        with globals_seeded(derive(seed, self.view.salt)):
            for stretch in self.stretches[1:]:
                if stands_for_pil:
                    pixels = value.numpy().transpose(1, 2, 0)
                    value, stands_for_pil = pil.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels), False
                if stretch.view and isinstance(value, pil.Image) and value.mode == "RGB":
                    image, stands_for_pil = Decoded(np.asarray(value), *value.size), stretch.gives_pil
                    (value,) = render_one(ImageDecoder(), [stretch.view], image, seed, limits)
                    continue
                for step in stretch.steps:
                    value = step(value)
        return _as_tensors(value, pil)


def _as_tensors(value: Any, pil: Any) -> Any:
    import torch

    if type(value) in (list, tuple):
        return type(value)(_as_tensors(each, pil) for each in value)
    if isinstance(value, pil.Image):
        return torch.from_numpy(np.atleast_3d(np.array(value)).transpose(2, 0, 1))
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        return torch.from_numpy(np.array(value, order="C"))
    return value


def _flat(transform: Any) -> Iterator[Any]:
    """The steps of nested compositions."""
    name, step = name_of(transform), Step(transform, Held("pil"))
    try:
        if name not in ("v1.Compose", "v2.Compose", "torch.Sequential"):
            raise Unknown
        inner = transform if name == "torch.Sequential" else step.transforms
        step.check_all_read()
    except Unknown:
        yield transform
    else:
        for each in inner:
            yield from _flat(each)


def _input(steps: Sequence[Any]) -> Held:
    """A transform gets a PIL image, unless it needs a tensor and makes none itself."""
    for step in steps:
        names = {shown(kind) for kind in type(step).__mro__}
        if not names.isdisjoint(conversions.TAKE_PIL):
            break
        if not names.isdisjoint(conversions.NEED_TENSORS) and not _passes_pil_on(step, steps):
            return Held("bytes" if all(map(_is_from_library, steps[: steps.index(step)])) else "pil")
    return Held("pil")


def _passes_pil_on(step: Any, steps: Sequence[Any]) -> bool:
    """The second API's steps for tensors leave a PIL image alone, for a later step to convert."""
    lenient = name_of(step) in ("v2.ToDtype", "v2.ConvertImageDtype", "v2.RandomErasing")
    return lenient and not {"ToTensor", "PILToTensor", "ToImage"}.isdisjoint(map(shown, steps))


def _is_from_library(step: Any) -> bool:
    """A step of the user's own may be the one that makes a tensor of a PIL image."""
    return shown(step) != "Lambda" and any(
        name_of(kind).startswith(("v1.", "v2.")) and kind.__name__ != "Transform" for kind in type(step).__mro__
    )


def recipe_of(transform: Any, number: int, takes: str | None) -> Recipe:
    """The recipe of the view with this number. `takes` is "pil" or "tensor", if the user has said which."""
    steps = list(_flat(transform))
    held: Held | None = _input(steps) if takes is None else Held("pil" if takes == "pil" else "bytes")
    stretches, notes, done, known, is_random = list[Stretch](), [], list[Operation](), list[Any](), False

    def close(held: Held) -> None:
        salt = derive("view", number, len(stretches)) if number or stretches else 0
        view = View.of(sequence(*done), salt, held.channels, held.scaling, held.typed)
        stretches.append(Stretch(known[:] if stretches else [], view, not held.torch))
        del done[:], known[:]

    for step in steps:
        try:
            if held is None:
                raise Unknown("it follows a step that may give any tensor")
            operation, after = read(step, held)
        except Unknown as reason:
            if held and (known or not stretches):
                close(held)
            stretches.append(Stretch([step]))
            notes.append((shown(step), str(reason)))
            # A step that gets an RGB image usually gives one. `go_on` looks, and otherwise runs the originals.
            held, is_random = Held("pil") if held == Held("pil") else None, True
            continue
        if held.erased and held.scaling and after.scaling:
            done[:] = [conversions.rescaled(each, held.scaling, after.scaling) for each in done]
        done.append(operation)
        known.append(step)
        notes.append((shown(step), ""))
        held, is_random = after, is_random or operation.is_random()
    if held and (known or not stretches):
        close(held)
    return Recipe(stretches, notes, is_random, held and held.mask_dtype)
