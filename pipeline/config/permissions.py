"""The ways in which a config could run code, and which of them the caller has allowed."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from typing import Any

from shardline.config.spelling import inside, nearest
from shardline.sources.errors import UsageError
from shardline.sources.limits import Limits
from shardline.sources.storage.patterns import split_patterns
from shardline.sources.storage.urls import is_command

_SWITCHES = ("pipe:", "allow_pickle", "trust_remote_code", "storage_options")
# Other filesystems may unpickle their metadata, render templates, or load one more by name.
_PLAIN_PROTOCOLS = frozenset(
    "file local memory http https hf s3 s3a gs gcs az abfs abfss adl oss oci ftp sftp webhdfs zip tar".split()  # noqa: SIM905
)
_PLAIN_OPTIONS = frozenset(
    """access account_key account_name anon auth client_id client_kwargs client_secret config_kwargs
    connection_string cookies credential default_block_size endpoint endpoint_url headers host key params password
    port profile project proxy region_name requester_pays s3_additional_kwargs sas_token secret ssl tenant_id
    timeout token trust_env use_ssl user username verify_ssl version_aware""".split()  # noqa: SIM905
)


class Permissions:
    """What `allow=` says.

    Attributes:
        named: The functions and objects that a config may name.
    """

    def __init__(self, allow: Mapping[str, Any] | Iterable[str]) -> None:
        if not isinstance(allow, Mapping):
            allow = dict.fromkeys([allow] if isinstance(allow, str) else allow, True)
        self.named = {name: value for name, value in allow.items() if not isinstance(value, bool)}
        self._switches = {name for name, value in allow.items() if value is True}
        for name in self._switches:
            if name not in _SWITCHES and not str(name).endswith("://"):
                raise UsageError(
                    f"allow= lists {getattr(name, '__name__', name)!r}, which is none of {', '.join(_SWITCHES)} or a "
                    f"protocol.{nearest(name, _SWITCHES)} Pass a function under its name: allow={{'name': function}}"
                )

    def _require(self, switch: str, what: str) -> None:
        if switch not in self._switches:
            raise UsageError(
                f"{what} If you trust the config, pass allow={{{switch!r}: True}}, or --allow {switch} to a command."
            )

    def check_argument(self, name: str, value: Any, where: str) -> None:
        """Refuse a keyword that lets data or a library run code."""
        if name == "storage_options" and isinstance(value, Mapping):
            self._check_options(value, where)
        elif value and name in _SWITCHES:
            self._require(name, f"{where} would run code that comes with the data.")

    def _check_options(self, options: Mapping[str, Any], where: str) -> None:
        for name, value in options.items():
            if name in _PLAIN_PROTOCOLS and isinstance(value, Mapping):
                self._check_options(value, inside(where, name))
            elif name not in _PLAIN_OPTIONS:
                hint = nearest(name, _PLAIN_OPTIONS)
                self._require("storage_options", f"{inside(where, name)} is not known to load no code.{hint}")

    def check_urls(self, text: str, where: str) -> None:
        """Refuse commands and unknown filesystems, however braces and "::" spell them."""
        for pattern in split_patterns(text, Limits()):
            for url in pattern:
                if is_command(url.strip()):
                    self._require("pipe:", f"{where} names a command or standard input.")
                elif ":" in url:
                    for link in re.split(r"::(?![0-9A-Fa-f:.]*\])", url):
                        protocol = link.partition("://")[0].lower()
                        if ("://" in link or link != url) and protocol not in _PLAIN_PROTOCOLS:
                            hint = nearest(protocol, _PLAIN_PROTOCOLS)
                            what = f"{where} uses a filesystem that is not known to load no code.{hint}"
                            self._require(f"{protocol}://", what)
