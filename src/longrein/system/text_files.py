"""Reading a file that someone wrote. A failure is an InputError that names the place."""

from json import detect_encoding
from pathlib import Path

from longrein.core.errors import InputError


def read_bytes(path: Path, most: int = -1) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(most)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None


def read_text(path: Path, max_mib: int | None = None, errors: str = "strict") -> str:
    """With no byte order mark, and with Unix line ends. It takes UTF-16 too, which PowerShell writes."""
    data = read_bytes(path, max_mib * 2**20 + 1 if max_mib else -1)
    if max_mib and len(data) > max_mib * 2**20:
        raise InputError(f"{path}: such a file holds at most {max_mib} MiB")
    try:
        text = data.decode(detect_encoding(data), errors)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}: not UTF-8 text; save the file as UTF-8") from None
    if "\0" in text:
        raise InputError(f"{path}: not UTF-8 text; save the file as UTF-8")
    return text.replace("\r\n", "\n").replace("\r", "\n")
