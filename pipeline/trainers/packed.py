"""Packed blocks as a transformers model must get them, so that no document attends to another.

Models differ in how they can be told the boundaries, and some cannot be told. Each is therefore tried on a few tokens.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch

from shardline.sources.errors import UsageError
from shardline.stages.collate import PAD
from shardline.stages.text.fields import BOUNDS, MASK, POSITIONS, SAMPLES, TOKENS

_IGNORED = -100
OURS = (MASK, BOUNDS, SAMPLES, PAD, "max_seqlen")
# A mask of our own would take the place of the model's local attention.
_LOCAL_ATTENTION = ("sliding_window", "local_attention", "attention_chunk_size")

Form = Callable[[torch.Tensor, Any], dict[str, Any]]
"""From the position ids and the model to the arguments that tell it the boundaries."""


class _Needs(NamedTuple):
    form: Form
    causal: bool


_known: WeakKeyDictionary[Any, dict[Any, _Needs]] = WeakKeyDictionary()


def packed_inputs(batch: Mapping[str, Any], model: Any) -> dict[str, Any]:
    """The arguments with which a transformers model gives each packed document the logits that it has alone.

    Call `model(**packed_inputs(batch, model))` on a batch from `pack(boundaries=True)`. "labels", if the batch has
    them, become -100 on padding, in the rows that "__pad__" marks, and for a causal model at each document's first
    token. `HFTrainer` does all this.

    The first call runs the model on a few tokens, to learn how it takes boundaries, so every rank must make it.

    Raises:
        UsageError: If the model cannot keep documents apart.
    """
    return with_boundaries(with_masked_labels(batch, model), model)


def with_masked_labels(batch: Mapping[str, Any], model: Any) -> dict[str, Any]:
    """The batch with no label that would be predicted from another document, or is padding."""
    positions, labels = _positions(batch), batch.get("labels")
    if not isinstance(labels, torch.Tensor) or labels.shape != positions.shape:
        return dict(batch)
    unwanted = (positions == 0) & _needs(model).causal
    if isinstance(tokens := batch.get(TOKENS), torch.Tensor) and tokens.shape == labels.shape:
        tokens = tokens.to(labels.device)
        if (labels[:, :-1] == tokens[:, 1:]).sum() > (labels == tokens).sum():  # The user has shifted them.
            unwanted = torch.zeros_like(unwanted)
    if PAD in batch:  # Blocks that are repeated to fill a batch or a step.
        unwanted |= torch.as_tensor(batch[PAD], device=unwanted.device).reshape(-1, 1)
    if MASK in batch:
        unwanted |= batch[MASK].to(unwanted.device) == 0
    return {**batch, "labels": labels.masked_fill(unwanted.to(labels.device), _IGNORED)}


def with_boundaries(batch: Mapping[str, Any], model: Any) -> dict[str, Any]:
    """The batch without the fields that only describe the packing, and with the boundaries in the model's form."""
    kept = {name: value for name, value in batch.items() if name not in OURS and not name.startswith("__")}
    return kept | _needs(model).form(_positions(batch), transformer_in(model))


def is_transformer(module: Any) -> bool:
    """Whether this is a transformers model, or the trunk of one."""
    return any(kind.__name__ == "PreTrainedModel" for kind in type(module).__mro__)


def transformer_in(model: Any) -> Any:
    """The transformers model inside any wrappers, or None."""
    return next(filter(is_transformer, model.modules()), None)


def _positions(batch: Mapping[str, Any]) -> torch.Tensor:
    positions = batch.get(POSITIONS) if isinstance(batch, Mapping) else None
    if not isinstance(positions, torch.Tensor) or positions.dim() != 2:
        raise UsageError(
            f"The batch has no {POSITIONS} of shape (blocks, length), so the model cannot tell its documents apart. "
            "Use .pack(length, boundaries=True), batch the blocks, and keep that field."
        )
    return positions


def _by_positions(positions: torch.Tensor, model: Any) -> dict[str, Any]:
    """transformers finds the boundaries in the position ids, but only where there is neither a mask nor a cache."""
    arguments: dict[str, Any] = {POSITIONS: positions} | (
        {"use_cache": False} if hasattr(model.config, "use_cache") else {}
    )
    if "flash" in str(_attention(model)):  # These kernels read the position ids of one row at most.
        starts = (positions.flatten() == 0).nonzero().flatten()
        bounds = torch.cat([starts, starts.new_tensor([positions.numel()])]).int()
        longest = int(bounds.diff().max())
        arguments |= {"cu_seq_lens_q": bounds, "cu_seq_lens_k": bounds, "max_length_q": longest}
        arguments |= {"max_length_k": longest}
    return arguments


def _by_mask(causal: bool) -> Form:
    def form(positions: torch.Tensor, model: Any) -> dict[str, Any]:
        documents = (positions == 0).cumsum(1)
        seen = documents[:, None, :, None] == documents[:, None, None, :]
        mask = torch.full(seen.shape, torch.finfo(model.dtype).min, dtype=model.dtype, device=positions.device)
        return {POSITIONS: positions, MASK: mask.masked_fill_(seen.tril() if causal else seen, 0)}

    return form


def _attention(model: Any) -> Any:
    return getattr(model.config, "_attn_implementation", None)


def _needs(model: Any) -> _Needs:
    if (inner := transformer_in(model)) is None:
        raise UsageError(f"packed_inputs is for transformers models, and {type(model).__name__} holds none.")
    known = _known.setdefault(inner, {})
    if _attention(inner) not in known:
        modes = {module: module.training for module in model.modules()}
        try:
            with torch.no_grad():
                known[_attention(inner)] = _probe_outermost(model.eval(), inner)
        finally:
            for module, training in modes.items():
                module.training = training
    return known[_attention(inner)]


def _probe_outermost(model: Any, inner: Any) -> _Needs:
    """A sharded model works only through its wrapper. A wrapper of the user's may take other arguments."""
    try:
        return _probe(model, inner)
    except (TypeError, LookupError, AttributeError, UsageError) as error:
        if isinstance(error, UsageError) and not isinstance(error.__cause__, TypeError):
            raise
    return _probe(getattr(inner, "base_model", inner), inner)


def _probe(model: Any, inner: Any) -> _Needs:
    """The first form in which a document's outputs are its own, whichever document comes before it."""
    tokens = min(getattr(inner.get_input_embeddings(), "num_embeddings", 100), 1000)
    drawn = torch.randint(tokens // 4, tokens, (3, 2, 6), generator=torch.Generator().manual_seed(0), device="cpu")
    before, other, document = drawn.to(inner.device)
    positions = torch.arange(6, device=inner.device).repeat(2, 2)

    def outputs(first: torch.Tensor, second: torch.Tensor, join: int, **arguments: Any) -> torch.Tensor:
        result: torch.Tensor = model(**{TOKENS: torch.cat([first, second], join)}, **arguments)[0]
        return result.float()

    def apart(first: torch.Tensor, second: torch.Tensor) -> float:
        return float((first - second).abs().mean())

    # Beside other rows, a mixture of experts rounds differently. That is the noise which is to be allowed for.
    alone, again = (outputs(neighbour, document, 0)[2:] for neighbour in (before, other))
    if alone.shape[:2] != document.shape:
        raise UsageError(f"{type(inner).__name__} gives one output for a whole block, so it cannot take packed ones.")
    joined, rejoined = (outputs(first, document, 1)[:, 6:] for first in (before, other))
    noise, leak = apart(alone, again), apart(joined, rejoined)
    early = [outputs(document, last, 1)[:, :6] for last in (before, other)]
    causal = apart(*early) <= 10 * noise + 1e-3 * leak
    local = any(getattr(inner.config.get_text_config(), name, None) for name in _LOCAL_ATTENTION)
    failure = None
    for form in [_by_positions, *[_by_mask(causal)] * (not local)]:
        try:
            packed, repacked = (
                outputs(first, document, 1, **form(positions, inner))[:, 6:] for first in (before, other)
            )
        except (TypeError, ValueError, RuntimeError, IndexError) as error:  # The model does not know this form.
            failure = failure or error
            continue
        if apart(packed, repacked) <= 10 * noise + 1e-4 * leak and apart(packed, alone) <= apart(joined, alone) / 4:
            return _Needs(form, causal)
    raise UsageError(
        f"{type(inner).__name__} cannot keep packed documents apart: one's outputs depend on those before it in "
        "the block. Batch whole documents with .bucket(), or accept that and pack without boundaries=True."
    ) from failure
