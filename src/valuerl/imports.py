"""Importing users' modules and optional extras."""

import os
import sys
from importlib import import_module, invalidate_caches
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType

from valuerl.errors import UsageError


def import_user_module(name: str) -> ModuleType:
    """Import a module that the user named, looking in the working folder first."""
    if not all(part.isidentifier() for part in name.split(".")) or name.endswith(".py"):
        raise UsageError(
            f"{name!r} is not a module name. For my_file.py in the working folder write "
            "my_file:Name, and for folder/my_file.py write folder.my_file:Name."
        )
    if name not in sys.modules and str(Path.cwd()) not in sys.path:
        sys.path.insert(0, str(Path.cwd()))
    invalidate_caches()
    try:
        return import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise  # The module exists, and one of its own imports failed.
        raise UsageError(
            f"There is no module {name!r} in the working folder or on PYTHONPATH."
        ) from None


def check_stored_reference(reference: str, run: Path, option: str) -> None:
    """Refuse a `module:Name` read from a run, unless the module is plainly the user's own."""
    module, colon, _ = reference.partition(":")
    if colon and module not in sys.modules and not is_users_module(module, run):
        raise UsageError(
            f"This run names the module {module!r}, which is not in the working folder or on "
            f"PYTHONPATH, outside the run. If you trust it, name it again: --{option} {reference}"
        )


def is_users_module(module: str, run: Path) -> bool:
    """Whether it is the script, or lies in the working folder or on PYTHONPATH outside the run."""
    if module == "__main__":
        return True
    folders = [Path.cwd(), *map(Path, filter(None, os.getenv("PYTHONPATH", "").split(os.pathsep)))]
    search = [str(folder) for folder in folders]
    invalidate_caches()
    for part in module.split("."):
        spec = PathFinder.find_spec(part, search)
        # Read without the lazy lookup of namespace packages, which needs the parent imported.
        search = [str(Path(folder, part)) for folder in search if Path(folder, part).is_dir()]
        places = [spec.origin] if spec and spec.origin else search
        if spec is None or any(Path(p).resolve().is_relative_to(run.resolve()) for p in places):
            return False
    return bool(spec and spec.origin)


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    if find_spec(module.partition(".")[0]) is None:
        raise UsageError(
            f"This needs the {extra!r} extra. Install it with: {_install_command(extra)}"
        )
    return import_module(module)


def _install_command(extra: str) -> str:
    """The extra's own packages, which install the same way however valuerl was installed."""
    from importlib.metadata import requires
    from shlex import join

    requirements = [line.replace('"', "'").partition(";") for line in requires("valuerl") or []]
    packages = [name.strip() for name, _, marker in requirements if f"== '{extra}'" in marker]
    return join([sys.executable, "-m", "pip", "install", *packages])
