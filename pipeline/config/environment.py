"""`${NAME}` in a config's text, and keeping what it stood for out of messages."""

from __future__ import annotations

import os
import re

from shardline.sources.errors import UsageError

_REFERENCE = re.compile(r"\$(\$?)\{([A-Za-z_]\w*)(?::-([^}]*))?\}")
_SHORTEST_SECRET = 4


class Environment:
    """Fills in variables, and remembers their values."""

    def __init__(self) -> None:
        self._used: dict[str, str] = {}

    def fill(self, text: str, where: str) -> str:
        """Replace each `${NAME}` and `${NAME:-default}`. `$${NAME}` stands for the text `${NAME}`."""

        def value(match: re.Match[str]) -> str:
            escaped, name, default = match.groups()
            if escaped:
                return match[0][1:]
            if found := os.environ.get(name):
                self._used[found] = name
                return found
            if default is None:
                raise UsageError(
                    f"{where} needs the environment variable {name}, which is unset or empty. "
                    f"Set it, or give a default: ${{{name}:-default}}"
                )
            return str(default)

        return _REFERENCE.sub(value, text) if "${" in text else text

    def scrub(self, message: str) -> str:
        """The message with each variable's name in place of its value."""
        for value in sorted(self._used, key=len, reverse=True):
            if len(value) >= _SHORTEST_SECRET:
                name = f"${{{self._used[value]}}}"
                message = message.replace(value, name).replace(repr(value)[1:-1], name)
        return message
