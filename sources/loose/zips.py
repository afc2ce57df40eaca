"""List a zip's members from its directory, and unpack one from its own bytes."""

from __future__ import annotations

import io
import stat
import struct
import warnings
import zipfile
import zlib
from collections import Counter
from contextlib import suppress
from itertools import pairwise

from shardline.sources.errors import DataError, ReadError, ShardlineWarning, UsageError
from shardline.sources.formats.files import impostor
from shardline.sources.loose.labels import composed
from shardline.sources.loose.naming import Member, place
from shardline.sources.loose.trees import is_hidden
from shardline.sources.storage import Storage, redact

_HEADER = struct.Struct("<4s22xHH")  # its mark, and the lengths of the name and the extras that follow
_LONGEST_HEADER = _HEADER.size + 2 * 0xFFFF
_LONGEST_END = 22 + 0xFFFF  # the last record, with a comment
_ENCRYPTED, _UTF8 = 1, 1 << 11
_UNICODE_PATH = 0x7075
_METHODS = {9: "Deflate64, which Windows uses for large files", 12: "bzip2", 14: "LZMA", 93: "Zstandard", 95: "xz"}
_REMEDY = "Unpack the zip, or make it again with plain deflate and no password."


def members(
    storage: Storage, url: str, root: str | None, layout: str | None, tally: Counter[str]
) -> list[tuple[str, Member]]:
    """The files below the folder `root`, each after its path in it. By default that is the folder that was zipped."""
    infos, end = _directory(storage, url)
    starts = sorted({end, *(info.header_offset for info in infos)})
    following = dict(pairwise(starts))
    found, links = [], []
    while infos:
        info = infos.pop()
        name = _name(info)
        parts = [part for part in name.split("/") if part not in ("", ".", "..")]
        if name.endswith("/") or not parts or (info.external_attr & 0x10 and not info.file_size):  # a folder
            continue
        if any(map(is_hidden, parts)):
            tally["hidden"] += 1
        elif stat.S_ISLNK(info.external_attr >> 16):
            links.append(name)
        elif info.flag_bits & _ENCRYPTED:
            raise DataError(f"{redact(url)}, {name}: it is encrypted. {_REMEDY}")
        elif (method := info.compress_type) not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            how = _METHODS.get(method, f"method {method}")
            raise DataError(f"{redact(url)}, {name}: it is compressed with {how}. {_REMEDY}")
        elif not 0 <= (start := info.header_offset) < end:
            raise DataError(f"{redact(url)}, {name}: the directory puts it outside the zip. Copy the zip again.")
        else:
            stop, path = min(following[start], start + _LONGEST_HEADER + info.compress_size), "/".join(parts)
            name_crc = zlib.crc32(info.orig_filename.encode("utf-8" if info.flag_bits & _UTF8 else "cp437"))
            member = Member(url, info.file_size, info.CRC, path, start, stop, info.compress_size, method, name_crc)
            found.append((path, member))
    if links:
        tally["ignored"] += len(links)
        message = f"{redact(url)}: links are left out: {len(links):,}, such as {links[-1]}. Zip the files themselves."
        warnings.warn(message, ShardlineWarning, stacklevel=2)
    return _below(found, _wrapper(found, layout) if root is None else root, url)


def _directory(storage: Storage, url: str) -> tuple[list[zipfile.ZipInfo], int]:
    """The entries, and the byte at which the last member ends."""
    head = storage.read(url, 0, 512)  # zipfile would take a missing file for a bad one
    try:
        with zipfile.ZipFile(file := storage.file(url)) as archive:
            infos, end = archive.infolist(), archive.start_dir
            file.seek(max(file.seek(0, io.SEEK_END) - _LONGEST_END, end))
            tail = file.read()
        # One damaged length hides the entries after it, which zipfile does not notice.
        (count,) = struct.unpack_from("<H", tail, tail.rindex(b"PK\x05\x06") + 10)
        if count not in (0xFFFF, len(infos) & 0xFFFF):
            raise zipfile.BadZipFile(f"it has {len(infos):,} entries, and should have {count:,}")
    except (zipfile.BadZipFile, NotImplementedError, ValueError, OverflowError, OSError, struct.error) as error:
        if isinstance(cause := error.__context__ or error, ReadError):
            raise cause from None
        if not head.startswith(b"PK") and (what := impostor(head)):
            raise DataError(f"{redact(url)} is {what}") from None
        raise DataError(
            f"{redact(url)} has no sound zip directory at its end ({error}). If it is cut short, copy it again. If it "
            "is split into parts, join them: zip -s 0 PARTS.zip --out WHOLE.zip"
        ) from None
    if infos and infos[0].header_offset > 0 and not infos[0].header_offset % (1 << 32):
        # Finder has written zips of over 4 GB with offsets of 32 bits, which wrap round.
        reached = 0
        for info in infos:
            info.header_offset = reached + (info.header_offset - reached) % (1 << 32)
            reached = info.header_offset + info.compress_size
    return infos, end


def _name(info: zipfile.ZipInfo) -> str:
    """Without the flag for UTF-8, macOS and Linux write it all the same, and Windows may add it as an extra."""
    name = info.orig_filename
    if not info.flag_bits & _UTF8:
        spelled, at = name.encode("cp437"), 0
        while at + 4 <= len(info.extra):
            kind, length = struct.unpack_from("<HH", info.extra, at)
            extra, at = info.extra[at + 4 : at + 4 + length], at + 4 + length
            if kind == _UNICODE_PATH and extra[:5] == struct.pack("<BI", 1, zlib.crc32(spelled)):
                spelled = extra[5:] or spelled
        with suppress(UnicodeDecodeError):
            name = spelled.decode()
    return name.replace("\\", "/")


def _wrapper(found: list[tuple[str, Member]], layout: str | None) -> str:
    """The one folder that holds everything, unless it is the only class."""
    tops = {path[: path.find("/") + 1] for path, _ in found}
    is_class = layout == "classes" and all(path.count("/") == 1 for path, _ in found)
    return tops.pop() if len(tops) == 1 and not is_class else ""


def _below(found: list[tuple[str, Member]], root: str, url: str) -> list[tuple[str, Member]]:
    wanted = [composed(part) for part in root.replace("\\", "/").split("/") if part not in ("", ".")]
    if not wanted:
        return found
    split = ((path.split("/", len(wanted)), member) for path, member in found)
    kept = [(parts[-1], member) for parts, member in split if list(map(composed, parts[:-1])) == wanted]
    if found and not kept:
        raise UsageError(f"{redact(url)} has no folder {root!r}. Its paths are like {found[0][0]!r}.")
    return kept


def content_start(member: Member, span: bytes | memoryview) -> int:
    """How far behind a member's `start` its content begins. `span` has the zip's bytes from there, up to that point."""
    mark, name_length, extra_length = _HEADER.unpack_from(span) if len(span) >= _HEADER.size else (b"", 0, 0)
    start = int(_HEADER.size + name_length + extra_length)
    if mark != b"PK\x03\x04" or member.start + start + member.stored > member.stop:
        raise _damaged(member, "its header is not there")
    if zlib.crc32(span[_HEADER.size : _HEADER.size + name_length]) != member.name_crc:
        raise _damaged(member, "its header has another name")
    return start


def _damaged(member: Member, cause: object) -> DataError:
    return DataError(f"{place(member)}, at byte {member.start:,}, is damaged ({cause}). Copy the zip again.")


def unpack(member: Member, span: bytes | memoryview) -> bytes:
    """A member's content, from the zip's bytes between its `start` and `stop`."""
    start = content_start(member, span)
    stored = memoryview(span)[start : start + member.stored]
    try:
        if len(stored) < member.stored:
            raise zlib.error("its header is not there")
        if member.method == zipfile.ZIP_STORED:
            data = bytes(stored)
        else:
            data = zlib.decompressobj(-zlib.MAX_WBITS).decompress(stored, member.size + 1)
        if len(data) != member.size or zlib.crc32(data) != member.crc:
            raise zlib.error("it does not match its size and CRC")
    except zlib.error as error:
        raise _damaged(member, error) from None
    return data
