"""Write a file so that nobody sees half of it, and so that a failure loses nothing."""

import shutil
import uuid
from pathlib import Path


def replace_text(path: Path, text: str) -> None:
    """Writes `text` to a draft beside `path`, and renames the draft."""
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        draft.write_bytes(text.encode(errors="backslashreplace"))
        if isinstance(path, Path) and path.exists():  # an object in a cloud bucket has no mode
            shutil.copymode(path, draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
