"""The fluent methods for text, for batches of like samples, and for writing a pipeline out."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, TypeVar, cast

from shardline.engine.planning.assembly import hinders_planning
from shardline.export import write_shards
from shardline.fluent.chain import Chain
from shardline.sources.codecs.decoder import Decoder
from shardline.sources.errors import UsageError
from shardline.stages.base.arguments import OnError
from shardline.stages.buckets import BatchBy, Bucket
from shardline.stages.columns import Column
from shardline.stages.tables import Join
from shardline.stages.text import Pack, PackWhole, Tokenize, Varlen

Self = TypeVar("Self", bound="TextMethods")


class TextMethods(Chain):
    """Part of `Pipeline`."""

    def tokenize(
        self: Self,
        tokenizer: Any,
        field: str = "text;txt",
        *,
        to: str = "input_ids",
        keep: bool = False,
        add_special_tokens: bool = True,
        batched: bool = False,
        on_error: OnError | None = None,
    ) -> Self:
        """Turn text into an `int32` array of token ids: a string into the array, a dict into a dict with `to`.

        Nothing is padded or truncated, whatever the tokenizer's own settings, and yours is not changed.

        Args:
            tokenizer: A `tokenizers.Tokenizer`, a transformers tokenizer, the path of a tokenizer.json or
                its folder, a name on the Hugging Face Hub ("name" or "name@revision"), or a function. A
                function gives ids, or a dict with "input_ids" whose other entries become fields.
            field: The first of these that a dict has holds its text, as `str` or UTF-8.
            keep: Keep the text beside its tokens.
            add_special_tokens: Let a Hugging Face tokenizer add its own, such as [CLS].
            batched: The function takes a list of texts. The lists vary with timing, so each result must
                depend on its own text alone.

        >>> next(iter(sl.mock({"text": "hi"}, 1).tokenize(lambda text: list(text.encode()))))
        {'input_ids': array([104, 105], dtype=int32)}
        """
        options: dict[str, Any] = {"add_special_tokens": add_special_tokens, "batched": batched, "on_error": on_error}
        return self.compose(Tokenize(tokenizer, field, to=to, keep=keep, **options))

    def pack(
        self: Self,
        size: int | None = None,
        *,
        length: int | Column | None = None,
        field: str = "input_ids",
        bos: int | None = None,
        eos: int | None = None,
        pad_id: int = 0,
        boundaries: bool = False,
        per_token: Mapping[str, float | Sequence[float]] | None = None,
        last: Literal["pad", "drop"] = "pad",
        whole: bool = False,
        window: int = 4096,
        on_error: OnError | None = None,
        documents: bool = False,
    ) -> Self:
        """Join token sequences and cut them into blocks of `size`. Unless it is planned, that is not countable.

        A block is a dict of arrays: `field`, as `int64`, and "attention_mask", which is False on padding.

        Args:
            length: With `whole`: the column that has each sample's tokens, without `bos` and `eos`, or a function of
                the columns. The blocks are then planned from the table, and countable. A length that turns out
                wrong is an error. If `size` is left out, this is the size.
            field: Where a dict has its tokens. An item that is no dict is the tokens.
            bos: The id to put before each document.
            eos: The id to put after each document.
            boundaries: Add "position_ids", which restart at each document and block, and "cu_seqlens":
                where each document starts, followed by `size` until it has `size + 1` entries.
                Padding counts as one more document. See `varlen`.
            per_token: Fields to cut alike, each with its value at `bos`, `eos` and padding: one number,
                or three. That number's kind makes the field `int64`, `float32` or `bool`.
            last: What becomes of each reader's last, partial block. "drop" loses its tokens.
            whole: Cut no sample: fit each `window` of them into padded blocks. A block's "samples" lists
                their other fields, in the order of their tokens. One that is too long is an error, which
                `on_error` may skip.
            documents: Add "__documents__", which names the block's documents in order, each as (file, key) or as
                its index in a dataset.

        >>> [block["input_ids"].tolist() for block in sl.mock([5, 6, 7], 2).pack(5, eos=1)]
        [[5, 6, 7, 1, 5], [6, 7, 1, 0, 0]]
        >>> [block["input_ids"].tolist() for block in sl.mock([5, 6, 7], 2).pack(5, eos=1, whole=True)]
        [[5, 6, 7, 1, 0], [5, 6, 7, 1, 0]]
        """
        options: dict[str, Any] = {"field": field, "bos": bos, "eos": eos, "pad_id": pad_id}
        options |= {"boundaries": boundaries, "per_token": per_token, "on_error": on_error, "documents": documents}
        if whole and last != "pad":
            raise UsageError("With whole=True any block may be padded and none is dropped. Leave out last=.")
        tokens, by = cast(tuple[Any, Any], (length, None) if size is None else (size, length))
        if size is None and (isinstance(length, str) or callable(length)):
            raise UsageError('pack needs the size of a block too, as in pack(4096, whole=True, length="tokens").')
        if by is not None and not whole:
            raise UsageError("length= plans blocks of whole samples. Pass whole=True, or leave it out.")
        return self.compose(
            PackWhole(tokens, window=window, by=by, **options) if whole else Pack(tokens, last=last, **options)
        )

    def varlen(self: Self) -> Self:
        """Make "cu_seqlens" one `int32` row for a batch's flattened tokens, and add "max_seqlen", an `int`.

        That is the form which flash attention's variable-length kernels take.

        >>> batch = next(iter(sl.mock([5, 6, 7], 2).pack(4, boundaries=True).batched(2).varlen()))
        >>> batch["cu_seqlens"].tolist(), batch["max_seqlen"]
        ([0, 3, 4, 6, 8], 3)
        """
        return self.compose(Varlen())

    def bucket(
        self: Self,
        max_tokens: int | None = None,
        *,
        size: int | None = None,
        lengths: Sequence[int] | None = None,
        multiple: int = 1,
        field: str = "input_ids",
        pad_id: float = 0,
        pad_fields: Mapping[str, float] | None = None,
        window: int = 4096,
        drop_short: bool = False,
        collate: Callable[[list[Any]], Any] | None = None,
        defaults: Mapping[str, Any] | None = None,
        on_error: OnError | None = None,
        length: Column | None = None,
        tolerance: int = 0,
        same_shape: bool = False,
    ) -> Self:
        """Batch samples of similar length, padded at the end of their first axis, with an "attention_mask".

        Each `window` samples are sorted into batches, which come in a seeded order. Without `length`, the
        pipeline is then not countable. A sample that fits no batch is an error, which `on_error` may skip.

        Args:
            max_tokens: The most rows times padded length in a batch.
            size: The most rows in a batch.
            lengths: Fixed buckets: a sample is padded to the shortest that holds it. Without them, a
                batch is padded to its longest sample, rounded up to `multiple`.
            field: The sequence that is measured, and padded with `pad_id`. Of a sound, its samples.
            pad_fields: Other sequences, each with the value that pads it. One that is as long as `field`
                gets the same width; any other is padded to its own longest.
            drop_short: With `lengths`, leave out what does not fill a batch, in every window. With `length`, also
                reach equal steps by leaving batches out, and not by cutting some in two.
            collate: As in `batched`, like `defaults`. It gets the padded samples.
            length: The column that has each sample's length, or a function of the columns. The batches are then
                planned from the table: they are countable, and the stages before run on each batch in the pool.
                A length that turns out wrong is an error.
            tolerance: By how much a length may be wrong, as rounded durations are. Each sample gets that much room.
            same_shape: With `length`: at each step, all ranks' batches have the same padded length.

        >>> sorted(tuple(batch["input_ids"].shape) for batch in sl.mock([5, 6, 7], 5).bucket(12, multiple=4))
        [(2, 4), (3, 4)]
        """
        options: dict[str, Any] = {"size": size, "lengths": lengths, "multiple": multiple, "field": field}
        options |= {"pad_id": pad_id, "pad_fields": pad_fields, "window": window, "drop_short": drop_short}
        options |= {"length": length, "tolerance": tolerance, "same_shape": same_shape}
        return self.compose(Bucket(max_tokens, collate=collate, defaults=defaults, on_error=on_error, **options))

    def batched_by(
        self: Self,
        key: Callable[[Any], Any] | str,
        size: int | Callable[[Any], int],
        *,
        decode: Callable[[Any], Mapping[str, Decoder | None]] | None = None,
        window: int = 4096,
        drop_short: bool = False,
        collate: Callable[[list[Any]], Any] | None = None,
        defaults: Mapping[str, Any] | None = None,
        on_error: OnError | None = None,
        planned: bool | None = None,
        same_shape: bool = False,
    ) -> Self:
        """Batch samples that have the same key. Unless that is planned, the pipeline is then not countable.

        Each `window` samples are sorted into batches, which come in a seeded order. A key's last batch
        in a window may be short.

        Args:
            key: A field's name, or a cheap function of the sample. It runs seeded, in the caller's thread.
                `on_error` may skip a sample on which it fails.
            size: The samples in a batch, or a function from the key to that.
            decode: A function from the key to built-in decoders, as `decode` takes them. Each batch is
                then decoded just before it is collated, so the window holds encoded samples. If
                `on_error` skips a sample here, its batch is one short.
            drop_short: Leave out what does not fill a batch, in every window.
            collate: As in `batched`, like `defaults`.
            planned: Plan the batches from the table, so that they are countable, and the stages before run on each
                batch in the pool. `key` is then a column, or a function of the columns that gives an array or a
                tuple of arrays. By default they are if `key` is among a `join`'s `columns`, and no stage hinders it.
            same_shape: For planned batches: at each step, all ranks' batches have the same key.

        >>> samples = sl.shards("data/train-0000.tar").decode(jpg=None)
        >>> all(len(set(batch["cls"].tolist())) == 1 for batch in samples.batched_by("cls", 4))
        True
        """
        options: dict[str, Any] = {"decode": decode, "window": window, "drop_short": drop_short}
        if planned is None:
            joined = [name for stage in self.stages if isinstance(stage, Join) for name in stage.names]
            planned = key in joined and (same_shape or not any(map(hinders_planning, self.stages[1:])))
        options |= {"planned": bool(planned), "same_shape": same_shape}
        return self.compose(BatchBy(key, size, collate=collate, defaults=defaults, on_error=on_error, **options))

    def write_shards(
        self,
        pattern: str | os.PathLike[str],
        max_count: int | None = 100_000,
        max_bytes: float | None = 1_000_000_000,
        *,
        renumber: bool = False,
        overwrite: bool = False,
        checksums: bool = False,
        storage_options: Mapping[str, Any] | None = None,
        dtype: Any = None,
    ) -> list[str]:
        """Write this rank's share of one whole epoch into indexed shards, and return their URLs.

        All ranks may call it at once, with one pattern: each adds its rank to its files' names. None waits
        for another. The pipeline's own epoch and position do not change. See `ShardWriter` for the options.

        A field whose name gives no format gains ".npy" if it is an array, ".txt" if a string, and else
        ".msgpack". Bytes keep their name. `decode(own_names=True)` takes those endings off again.

        With `dtype`, and a pattern that ends in .bin, it writes token files for `sl.tokens`: Megatron's .bin and .idx.
        Each item is a document: its "input_ids", without what its "attention_mask" marks as padding.

        Args:
            renumber: Give every item a new key. By default only those without a `__key__` get one.
            dtype: That of token files: "uint16" if the ids fit, and otherwise "int32".

        >>> sl.mock([5, 6, 7], 10).pack(8).write_shards("blocks/part-%03d.tar")
        ['blocks/part-000.tar']
        >>> len(sl.shards("blocks"))
        4
        """
        options: dict[str, Any] = {"max_count": max_count, "max_bytes": max_bytes, "overwrite": overwrite}
        options |= {"checksums": checksums, "storage_options": storage_options}
        return write_shards(self.compose()._progress, pattern, renumber, dtype, **options)
