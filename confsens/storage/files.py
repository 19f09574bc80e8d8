"""Serialisation of a `Document`, and file access."""

import json
import os
import uuid
from pathlib import Path
from typing import Any

import msgspec

from confsens.errors import ConfsensError, LimitError
from confsens.storage import schema

MAX_FILE_BYTES = 100_000_000
_LINE_WIDTH = 88


class NewerVersionError(ConfsensError):
    """The file's format version is later than `schema.VERSION`."""


def serialize_document(document: schema.Document) -> bytes:
    return (_format_json(msgspec.to_builtins(document), "") + "\n").encode()


def parse_document(content: bytes) -> schema.Document:
    if len(content) > MAX_FILE_BYTES:
        raise LimitError(f"The file exceeds the limit of {MAX_FILE_BYTES:,} bytes.")
    content = content.removeprefix(b"\xef\xbb\xbf")  # some editors add a BOM
    header = msgspec.json.decode(content, type=schema.Header)
    if header.format != schema.FORMAT:
        raise ConfsensError(f"format is {header.format!r}, not {schema.FORMAT!r}.")
    if header.version > schema.VERSION:
        raise NewerVersionError(
            f"The policy file has format version {header.version}, but this release "
            f"reads versions up to {schema.VERSION}. Upgrade confsens."
        )
    return msgspec.json.decode(content, type=schema.Document)


def read_file(path: Any) -> bytes:
    with _validate_path(path).open("rb") as file:
        return file.read(MAX_FILE_BYTES + 1)


def write_file(path: Any, content: bytes) -> None:
    """Replace `path` atomically, unless the new file would differ in its metadata."""
    target = _validate_path(path).resolve()
    if not target.parent.is_dir():
        raise ConfsensError(
            f"The directory {str(target.parent)!r} does not exist. Create it first."
        )
    temporary = target.with_name(f".confsens-{uuid.uuid4().hex}.tmp")
    try:
        with temporary.open("xb") as file:
            if target.exists():
                target.open("ab").close()  # a rename would ignore a read-only mode
                temporary.chmod(target.stat().st_mode)
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        if target.exists() and _get_ownership(target) != _get_ownership(temporary):
            target.write_bytes(content)
        else:
            os.replace(temporary, target)
    finally:
        temporary.unlink(missing_ok=True)


def _get_ownership(path: Path) -> tuple[int, int, int]:
    """Return the owner, the group and the number of hard links."""
    status = path.stat()
    return status.st_uid, status.st_gid, status.st_nlink


def _validate_path(path: Any) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise ConfsensError(f"path must be a str or a Path, not {type(path).__name__}.")
    result = Path(path).expanduser()
    if result.exists() and not result.is_file():
        raise ConfsensError(f"path {str(path)!r} is not a regular file. Name a file.")
    return result


def _format_json(value: Any, indent: str) -> str:
    """Indent `value`, keeping short objects and lists of numbers on one line."""
    line = json.dumps(value, ensure_ascii=False, allow_nan=False)
    if not isinstance(value, dict | list | tuple) or len(indent + line) <= _LINE_WIDTH:
        return line
    inner = indent + "  "
    if isinstance(value, dict):
        brackets = "{}"
        items = [
            f"{_format_json(key, inner)}: {_format_json(item, inner)}"
            for key, item in value.items()
        ]
    elif all(isinstance(item, int | float) for item in value):
        return line
    else:
        brackets, items = "[]", [_format_json(item, inner) for item in value]
    body = ",\n".join(inner + item for item in items)
    return f"{brackets[0]}\n{body}\n{indent}{brackets[1]}"
