"""Text that is tokenized already: files of token ids, read as blocks or as documents."""

from __future__ import annotations

import os
import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np

from shardline.sources.arguments import check_choice, check_count
from shardline.sources.catalog import Catalog, Known
from shardline.sources.errors import ShardlineWarning, UsageError
from shardline.sources.formats.base import Format
from shardline.sources.formats.files import list_files
from shardline.sources.formats.token_blocks import Blocks, TokenOptions
from shardline.sources.formats.token_documents import IndexedDocuments, ScannedDocuments
from shardline.sources.formats.token_file import TokenFile, inspect_file
from shardline.sources.formats.token_index import Pages
from shardline.sources.hashing import digest
from shardline.sources.shards.folders import absent_ranks
from shardline.sources.storage import Storage, Urls, basename


def token_dtype(given: Any) -> np.dtype[Any]:
    """A type of whole numbers, from its name, or as NumPy or torch has it."""
    try:
        dtype = np.dtype(str(given).removeprefix("torch.") if type(given).__module__ == "torch" else given)
    except (TypeError, ValueError):
        dtype = None
    if dtype is None or dtype.kind not in "iu":
        raise UsageError(f'dtype must be a type of whole numbers, such as "uint16" or "uint32", not {given!r}.')
    return dtype


_LOOKED_AT = 1 << 18  # tokens, among which a document should end


@dataclass(frozen=True)
class Tokens(TokenOptions, Format):
    """Blocks of `length` tokens, as `pack` gives them, from files of token ids; or their whole documents.

    It reads raw ids (nanoGPT's .bin, OLMo's .npy), llm.c's .bin, NumPy's .npy, and Megatron's .bin with its .idx.
    A block has "input_ids", as `int64`, and "attention_mask", which is False on padding. None spans two files.

    Args:
        urls: As for `sl.shards`. A folder gives its .bin and .npy files.
        dtype: That of files with no header or index: "uint16", or "uint32" if `vocab_size` needs it.
        eos: The id that ends each document, for `boundaries` and `documents`. Without it, the .idx tells.
        bos: In place of `eos`: the id that starts each document, as in llm.c's files.
        boundaries: Add "position_ids" and "cu_seqlens", as `pack` does.
        overlap: Give `length + 1` tokens, of which the last is the next block's first, for inputs and targets.
        last: What becomes of each file's last, partial block. "pad" fills it with `pad_id`. "drop" loses its tokens.
        documents: In place of `length`: give each document's "input_ids". If an .idx tells where they are, they are
            countable, and the column "tokens" has their lengths.
        run_length: How many neighbours stay together when the order is shuffled: by default up to 2 MB of them.
            1 is a full shuffle, with a read for each sample.
        vocab_size: An id that is not below it is an error. By default that bound is 2,097,152.
        idx: Whether each .bin has an .idx. By default it is looked for.
        options: As for `sl.lines`.

    >>> import numpy as np
    >>> np.arange(1, 8, dtype="uint16").tofile("train.bin")
    >>> [block["input_ids"].tolist() for block in sl.tokens("train.bin", 4, overlap=True)]
    [[1, 2, 3, 4, 5], [5, 6, 7, 0, 0]]
    """

    suffixes = (".bin", ".npy")

    def __post_init__(self) -> None:
        for name, least in {"length": 1, "eos": 0, "bos": 0, "pad_id": 0, "run_length": 1, "vocab_size": 1}.items():
            if (value := getattr(self, name)) is not None or name == "pad_id":
                check_count(name, value, least)
                object.__setattr__(self, name, int(value))
        for name in ("boundaries", "overlap", "documents"):
            check_choice(name, getattr(self, name), (False, True))
        check_choice("idx", self.idx, (None, False, True))
        check_choice("last", self.last, ("pad", "drop"))
        if self.dtype is not None:
            object.__setattr__(self, "dtype", str(token_dtype(self.dtype)))
        if self.documents == (self.length is not None):
            raise UsageError("sl.tokens takes either a block's length, as in sl.tokens(urls, 2048), or documents=True.")
        if self.documents and (self.boundaries or self.overlap or self.last != "pad"):
            raise UsageError("boundaries, overlap and last are for blocks. Leave them out, or give them to .pack().")
        if self.eos is not None and self.bos is not None:
            raise UsageError("One token is enough to tell documents apart. Pass eos= or bos=, not both.")

    def open(self, storage: Storage, urls: Urls, known: Known | None) -> Catalog:
        options = self.dtype, self.vocab_size, self.idx, Pages()
        urls = _with_ending(storage, urls)
        found = list_files(storage, urls, self.suffixes, lambda file, head: inspect_file(storage, file, head, *options))
        if absent := absent_ranks(basename(each.file.name) for each in found):
            message = f"These token files have none from {len(absent)} of the ranks that wrote them, such as rank "
            warnings.warn(f"{message}{absent[0]}. Did it fail, or is it still writing?", ShardlineWarning, stacklevel=2)
        bare = [each for each in found if each.documents is None and not each.offset]
        if bare and not self.dtype and any(each.documents for each in found):
            raise UsageError(f"{bare[0].file.name} has no .idx, unlike the others. Restore it, or pass dtype=.")
        mark = self.bos if self.eos is None else self.eos
        for each in found if self.boundaries or self.documents else ():
            _check_documents(each, mark)
        if found and mark is not None and (self.boundaries or self.documents):
            _look_for(storage, found[0], mark)
        facts = {name: getattr(self, name) for name in ("length", "eos", "bos", "last", "pad_id", "run_length")}
        facts |= {"format": "tokens", "boundaries": bool(self.boundaries), "overlap": bool(self.overlap)}
        facts["layout"] = digest([(each.dtype.str, each.documents.checksum if each.documents else 0) for each in found])
        if self.documents and mark is not None:
            if self.run_length:
                raise UsageError("run_length needs documents that an .idx counts. Use .shuffle(size) instead.")
            return ScannedDocuments(storage, found, facts, mark, self.eos is not None)
        catalog = IndexedDocuments(storage, found, facts) if self.documents else Blocks(storage, found, facts, self)
        if not catalog.bounds[-1] and any(each.tokens for each in found):
            message = f'No file holds a whole block of {self.length} tokens, so last="drop" leaves none.'
            warnings.warn(message, ShardlineWarning, stacklevel=2)
        if self.run_length:
            catalog.block, catalog.scatters = self.run_length, self.run_length == 1
        return catalog


def _with_ending(storage: Storage, urls: Urls) -> Urls:
    """Megatron names a dataset by what its .bin and .idx have in common."""
    path = os.fspath(urls) if isinstance(urls, str | os.PathLike) else ""
    is_prefix = path and storage.is_local(path) and not os.path.exists(path) and os.path.isfile(path + ".bin")
    return path + ".bin" if is_prefix else urls


def _look_for(storage: Storage, found: TokenFile, mark: int) -> None:
    count = min(found.tokens, _LOOKED_AT)
    data = storage.read(found.file.url, found.offset, found.byte(count)) if count > 1000 else b""
    if data and mark not in np.frombuffer(data, found.dtype):
        message = f"The id {mark} is not among the first {count:,} tokens of {found.file.name}. Check eos= or bos=."
        warnings.warn(message, ShardlineWarning, stacklevel=2)


def _check_documents(found: TokenFile, mark: int | None) -> None:
    if mark is None and found.documents is None:
        raise UsageError(f"{found.file.name} has no .idx to say where its documents are. Pass eos=, or bos=.")
    if mark is not None and mark > min(np.iinfo(found.dtype).max, found.limit - 1):
        raise UsageError(
            f"The id {mark:,} cannot occur in {found.file.name}, read as {found.dtype.name} with ids below "
            f"{found.limit:,}. Check eos= or bos=, dtype= and vocab_size=."
        )
