"""Writes that a crash, a full disk or another process cannot leave half done."""

import fcntl
import os
import secrets
from contextlib import suppress
from io import FileIO
from pathlib import Path


def replace_file(path: Path, content: bytes) -> None:
    target = path.resolve()
    if target.exists() and not target.is_file():  # Such as /dev/stdout, which must not be replaced.
        path.write_bytes(content)
        return
    draft = target.with_name(f".{target.name}.{secrets.token_hex(4)}")
    try:
        draft.write_bytes(content)
        os.replace(draft, target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        draft.unlink(missing_ok=True)


def open_locked(path: Path, lock: int = fcntl.LOCK_EX) -> FileIO:
    """Opens for appending. If the file is replaced or removed while this waits for its lock, it takes the new one."""
    while True:
        file = FileIO(path, "a+")
        try:
            fcntl.flock(file, lock)
        except BaseException:
            file.close()
            raise
        with suppress(FileNotFoundError):
            if os.path.samestat(os.fstat(file.fileno()), path.stat()):
                return file
        file.close()
