"""Names for files and LaTeX labels: lower-case ASCII, whatever the user's names are."""

import hashlib
import re
from collections import Counter
from collections.abc import Sequence

_LONGEST = 80


def _digest(name: str) -> str:
    return hashlib.sha256(name.encode(errors="backslashreplace")).hexdigest()[:6]


def slug(name: str) -> str:
    """The name in lower-case ASCII with hyphens. If that drops letters, a digest keeps it distinct."""
    plain = "-".join(re.findall("[a-z0-9]+", name.lower().replace("'", "")))
    if name.isascii() and len(plain) <= _LONGEST:
        return plain
    return f"{plain[:_LONGEST]}-{_digest(name)}".strip("-")


def distinct_slugs(names: Sequence[str]) -> list[str]:
    """A slug for each name. Names that differ only in case or punctuation all get a digest."""
    counts = Counter(map(slug, names))
    return [slug(name) + f"-{_digest(name)}" * (counts[slug(name)] > 1) for name in names]
