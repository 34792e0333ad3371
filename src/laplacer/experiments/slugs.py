"""Names for files and LaTeX labels: lower-case ASCII, whatever the user's names are."""

import hashlib
import re
from collections import Counter
from collections.abc import Sequence

_LONGEST = 80


def _digest(name: str) -> str:
    return hashlib.sha256(name.encode(errors="backslashreplace")).hexdigest()[:6]


def slug(name: str) -> str:
    """A name that loses letters ends in its digest, so that its slug does not depend on the other names."""
    plain = "-".join(re.findall("[a-z0-9]+", name.lower().replace("'", "")))
    if name.isascii() and len(plain) <= _LONGEST:
        return plain
    return f"{plain[:_LONGEST]}-{_digest(name)}".strip("-")


def distinct_slugs(names: Sequence[str]) -> list[str]:
    """For distinct names. Those that differ only in case or punctuation all get their digest."""
    counts = Counter(map(slug, names))
    return [slug(name) + f"-{_digest(name)}" * (counts[slug(name)] > 1) for name in names]
