"""Reading the small text files that users write, and writing ours whole or not at all."""

import codecs
import os
import uuid
from pathlib import Path

from .errors import UsageError

MAX_BYTES = 4 * 2**20


def read_text(path: Path) -> str:
    """UTF-8, or the UTF-16 that PowerShell writes, with any line endings."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise UsageError(f"{path} is larger than the limit of {MAX_BYTES // 2**20} MiB.")
        text = data.decode("utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        hint = '; in Excel, that is the type "CSV UTF-8"' * (path.suffix.lower() in (".csv", ".tsv", ".txt"))
        raise UsageError(f"{path} is not UTF-8 text. Save it as UTF-8{hint}.") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def write(path: Path, data: bytes) -> None:
    try:
        if path.exists() and not path.is_file():  # /dev/stdout and the like must not be replaced
            path.write_bytes(data)
            return
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_name(f".{uuid.uuid4().hex}.tmp")
        draft.write_bytes(data)
        os.replace(draft, path)
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}.") from None


def check_writable(path: Path) -> None:
    """Refuse now a file that could not be written at the end of a long run."""
    existing = next(p for p in (path, *path.absolute().parents) if os.path.exists(p))
    if existing.is_dir() == (existing == path):
        raise UsageError(f"cannot write {path}: {existing} is {'a' if existing == path else 'not a'} folder.")
    if not os.access(existing, os.W_OK):
        raise UsageError(f"cannot write {path}: permission denied.")
