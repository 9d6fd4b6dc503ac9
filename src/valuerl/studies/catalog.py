"""Finding the text of a study: a user's file, or a built-in one."""

from os import PathLike
from pathlib import Path

from valuerl.errors import UsageError, unknown

MAX_FILE_BYTES = 1_000_000
BUILTIN = Path(__file__).with_name("builtin")


def builtin_names() -> list[str]:
    return sorted(path.stem for path in BUILTIN.glob("*.toml"))


def study_text(source: str | PathLike[str]) -> str:
    """The text of a study file, or of a built-in study."""
    path = Path(source).expanduser()
    if not path.is_file():
        if str(source) in builtin_names():
            return (BUILTIN / f"{source}.toml").read_text(encoding="utf-8")
        raise unknown("study file or name", str(source), builtin_names())
    if path.stat().st_size > MAX_FILE_BYTES:
        raise UsageError(f"{path} is larger than a study file may be: {MAX_FILE_BYTES:,} bytes.")
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise UsageError(
            f"{path} is not UTF-8 text, which TOML must be. Save it as UTF-8."
        ) from None
    except OSError as error:
        raise UsageError(f"Can't read {path}: {error.strerror}.") from None
