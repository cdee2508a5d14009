"""Regular expressions that are compiled on first use."""

from __future__ import annotations

import re
from typing import Any, cast


class _LazyPattern:
    """A proxy for `re.Pattern` that compiles on the first attribute access."""

    def __init__(self, source: str, flags: int) -> None:
        self.pattern, self._flags = source, flags

    def __getattr__(self, name: str) -> Any:
        attribute = self.__dict__[name] = getattr(re.compile(self.pattern, self._flags), name)
        return attribute


def compile_pattern(source: str, flags: int = 0) -> re.Pattern[str]:
    """Return a pattern like `re.compile(source, flags)` that is compiled on first use.

    This shortens startup, because a typical run uses few of the parsers' patterns.
    """
    return cast("re.Pattern[str]", _LazyPattern(source, flags))
