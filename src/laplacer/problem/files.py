"""Reading and writing files, with size limits, versions and errors that name the place."""

import gzip
import hashlib
import io
import json
import os
import re
import reprlib
import uuid
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any, TypeVar, cast

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from laplacer.errors import NO_SPACE, LaplacerError, escape_controls, suggest

MAX_FILE_BYTES = 2**30
_CHUNK_BYTES = 2**20
_UNION_BRANCH = re.compile(r"bool|int|float|str|constrained-\w+|\w[-\w]*\[.*\]")  # pydantic's own names

PathLike = str | os.PathLike[str]
Item = TypeVar("Item")
Column = Annotated[list[Item], Field(fail_fast=True)]  # a long list: validation stops at its first fault


class Record(BaseModel):
    """The base of the schemas of files. An unknown key is refused, and a null value counts as not given."""

    model_config = ConfigDict(frozen=True, populate_by_name=True)

    @model_validator(mode="before")
    @classmethod
    def _check_keys(cls, data: Any) -> Any:
        if not isinstance(data, Mapping):
            return data
        spelled = [field.alias or name for name, field in cls.model_fields.items()]
        for key in data:
            if key not in spelled and key not in cls.model_fields:
                raise ValueError(f"unknown key {reprlib.repr(key)}. {suggest(str(key), spelled)}")
        return {key: value for key, value in data.items() if value is not None}


RecordT = TypeVar("RecordT", bound=BaseModel)


@contextmanager
def located(where: object) -> Iterator[None]:
    """Start any refusal raised inside with `where`, usually a file's name."""
    try:
        yield
    except LaplacerError as error:
        error.args = (f"{escape_controls(str(where))}: {error}",)
        raise


def validate(model: type[RecordT], data: Any) -> RecordT:
    """Check `data` against a pydantic model; the first fault becomes a `LaplacerError`."""
    try:
        return model.model_validate(data)
    except ValidationError as error:
        fault = error.errors(include_url=False)[0]
        parts = (part for part in fault["loc"] if not _UNION_BRANCH.fullmatch(str(part)))
        place = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in parts).lstrip(".")
        reason = fault["msg"].removeprefix("Value error, ").replace("Input should", "it should")
        if fault["type"] == "missing":
            raise LaplacerError(f"{place} is missing. Add it.") from None
        if fault["type"] == "model_type":
            reason = "expected `key: value` entries"
        if fault["type"] == "too_long":
            reason = f"past the limit of {fault['ctx']['max_length']:,} entries"
        if not isinstance(fault["input"], Mapping):
            place = f"{place or 'the content'} = {reprlib.repr(fault['input'])}"
        raise LaplacerError(f"{place}: {reason}" if place else reason) from None


def check_version(data: Any, format_name: str, version: int) -> dict[str, Any]:
    """Refuse another kind of file or a newer version. Returns the content without those two keys."""
    found = data.get("format") if isinstance(data, dict) else None
    if found != format_name:
        raise LaplacerError(f"format is {reprlib.repr(found)}. Give a {format_name!r} file here.")
    stored = data.get("version")
    if type(stored) is not int or stored < 1:
        raise LaplacerError(
            f"version is {reprlib.repr(stored)}. It must be a whole number from 1, without quotes or a point."
        )
    if stored > version:
        raise LaplacerError(f"format version {stored} is newer than version {version}. Upgrade laplacer.")
    return {key: value for key, value in data.items() if key not in ("format", "version")}


def as_path(path: object) -> Path:
    """A user's path with `~` expanded. It is checked here, so that `is_file` and the like never raise."""
    try:
        found = Path(os.path.expanduser(cast(str, path)))  # noqa: PTH111 (Path's refuses `~name`)
        with suppress(FileNotFoundError, NotADirectoryError):
            found.lstat()
    except (TypeError, ValueError):
        raise LaplacerError(f"{reprlib.repr(path)} is no name or path. Give one as text.") from None
    except OSError as error:
        raise LaplacerError(f"{path}: cannot be reached ({error.strerror}). Check the path.") from None
    return found


def is_json(path: Path) -> bool:
    return path.name.casefold().endswith((".json", ".json.gz"))


def _is_packed(path: Path) -> bool:
    return path.suffix.casefold() == ".gz"


def _size_up_to(path: Path, most: int) -> int:
    if not _is_packed(path):
        return path.stat().st_size
    with gzip.open(path) as file:
        return file.seek(most)  # unpacks without keeping anything


def _read_up_to(path: Path, most: int) -> bytes:
    """Read in chunks, because `read(most)` reserves that much memory however short the file is."""
    content = io.BytesIO()
    with gzip.open(path) if _is_packed(path) else path.open("rb") as file:
        while content.tell() < most and (chunk := file.read(_CHUNK_BYTES)):
            content.write(chunk)
    return content.getvalue()


def read_text(path: PathLike, limit: int = MAX_FILE_BYTES, newline: str | None = None) -> str:
    """A UTF-8 file's text, without a BOM. `.gz` files are unpacked, and `newline` is as for `open`."""
    path = as_path(path)
    try:
        # The first check keeps a large file out of memory. The second is for a pipe, which has no size.
        if _size_up_to(path, limit + 1) <= limit and len(content := _read_up_to(path, limit + 1)) <= limit:
            return io.TextIOWrapper(io.BytesIO(content), "utf-8-sig", newline=newline).read()
    except UnicodeDecodeError as error:
        raise LaplacerError(f"{path}: byte {error.start} is not UTF-8 text. Save it as UTF-8.") from None
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise LaplacerError(f"{path}: truncated or damaged ({error}). Save it again.") from None
    except OSError as error:
        raise LaplacerError(f"{path}: cannot be read ({error.strerror}). Check the path.") from None
    raise LaplacerError(f"{path}: larger than the limit of {limit // 2**20} MiB for this kind of file.")


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    entries = dict(pairs)
    if len(entries) < len(pairs):
        keys = sorted(key for key, _ in pairs)
        repeated = next(key for key, following in pairwise(keys) if key == following)
        raise ValueError(f"the key {repeated!r} is given twice")
    return entries


def read_json(path: PathLike) -> Any:
    try:
        return json.loads(read_text(path), object_pairs_hook=_without_repeats)
    except (ValueError, RecursionError) as error:
        raise LaplacerError(
            f"{path}: not valid JSON: {error}. Correct it (JSON has no comments or trailing commas), "
            "or if it was cut short, save it again."
        ) from None


def to_json(value: Any, **options: Any) -> str:
    """JSON that may hold NumPy's values. Whatever else JSON lacks is written as its `repr`."""
    return json.dumps(value, default=_plain, skipkeys=True, **options)


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray) and value.dtype.kind == "f":
        return np.ma.masked_invalid(value).tolist()  # null, as for a time that was not measured
    if hasattr(value, "tolist"):
        return value.tolist()
    return dict(value) if isinstance(value, Mapping) else repr(value)


def write_atomic(path: PathLike, content: str | bytes) -> None:
    """Replace `path` in one step, so that a failure or a second writer never leaves half a file."""
    path = as_path(path)
    data = content.encode() if isinstance(content, str) else content
    scratch = path.parent / f".{uuid.uuid4().hex}.tmp"
    try:
        if path.exists() and not path.is_file():  # replacing /dev/null, say, would break the machine
            raise LaplacerError(f"{path}: this is a folder or a device. Give a file's name.")
        path.parent.mkdir(parents=True, exist_ok=True)
        level = 9 if len(data) < 2**23 else 1  # on a million ops, the best packing takes a minute
        scratch.write_bytes(gzip.compress(data, level, mtime=0) if _is_packed(path) else data)
        scratch.replace(path)
    except OSError as error:
        raise cannot_write(path, error) from None
    finally:
        with suppress(OSError):
            scratch.unlink()


def checksum(path: Path) -> str:
    """A file's SHA-256, or an empty string for a link, a folder, a device or a file that cannot be read."""
    with suppress(OSError):
        if path.is_file() and not path.is_symlink():
            with path.open("rb") as file:
                return hashlib.file_digest(file, "sha256").hexdigest()
    return ""


def cannot_write(what: object, error: OSError) -> LaplacerError:
    remedy = "Free some space, or choose" if error.errno in NO_SPACE else "Choose"
    return LaplacerError(f"{what}: cannot be written ({error.strerror}). {remedy} another place.")
