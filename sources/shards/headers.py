"""Tar headers that depend on nothing but a member's name and size."""

from __future__ import annotations

_MAX_SIZE = 8**11
_OWNER = b"0000644\0" + b"0000000\0" * 2  # mode, user and group
_TIME = b"00000000000\0"
_MAGIC = bytes(100) + b"ustar\x0000" + bytes(80)  # from the link's name up to the prefix
_FIXED_SUM = sum(_OWNER + _TIME + b" " * 8 + _MAGIC)
_FILE_TAIL = b"\0 0" + _MAGIC + bytes(167)
_FILE_SUM = _FIXED_SUM + ord("0")


def header(name: bytes, size: int) -> bytes:
    """What precedes a regular file's data: a ustar block, after a PAX header only if one is needed."""
    if len(name) <= 100 and size < _MAX_SIZE:
        octal = b"%011o\0" % size
        checksum = _FILE_SUM + sum(name) + sum(octal)
        return b"%b%b%b%b%06o%b" % (name.ljust(100, b"\0"), _OWNER, octal, _TIME, checksum, _FILE_TAIL)
    prefix, records = b"", b""
    if len(name) > 100:
        cut = name.find(b"/", len(name) - 101)
        if 0 < cut <= 155:
            prefix, name = name[:cut], name[cut + 1 :]
        else:
            records += b"" if _is_utf8(name) else _record(b"hdrcharset", b"BINARY")
            records += _record(b"path", name)
    if size >= _MAX_SIZE:
        records += _record(b"size", b"%d" % size)
    pax = _block(b"PaxHeader", len(records), b"x") + records + bytes(-len(records) % 512) if records else b""
    return pax + _block(name[:100], size if size < _MAX_SIZE else 0, b"0", prefix)


def _block(name: bytes, size: int, kind: bytes, prefix: bytes = b"") -> bytes:
    head = name.ljust(100, b"\0") + _OWNER + b"%011o\0" % size + _TIME
    tail = kind + _MAGIC + prefix.ljust(167, b"\0")
    return head + b"%06o\0 " % sum(head + b" " * 8 + tail) + tail


def _record(keyword: bytes, value: bytes) -> bytes:
    body = b" %b=%b\n" % (keyword, value)
    length = len(body) + len(str(len(body)))
    return b"%d%b" % (len(body) + len(str(length)), body)  # the length counts its own digits


def _is_utf8(name: bytes) -> bool:
    return name.decode("utf-8", "ignore").encode() == name
