"""English plurals for messages."""


def pluralize(noun: str, count: int) -> str:
    """Return `noun` if `count` is 1, or else its regular plural."""
    if count == 1:
        return noun
    return f"{noun}es" if noun.endswith(("s", "x", "ch")) else f"{noun}s"


def format_count(count: int, noun: str) -> str:
    """Return `count` followed by `noun`, such as `1 iteration` or `1,024 iterations`."""
    return f"{count:,} {pluralize(noun, count)}"
