"""Whole-file writes that a crash or a full disk cannot leave half done."""

import os
import secrets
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
