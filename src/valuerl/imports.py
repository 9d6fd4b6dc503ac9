"""Importing users' modules and optional extras."""

import os
import sys
from collections.abc import Callable
from importlib import import_module, invalidate_caches
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

from valuerl.errors import UsageError, unknown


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


def reference_of(code: Any) -> str:
    """As `module:Name`. Angle brackets in the name mark what can't be imported."""
    if isinstance(code, str):
        return code
    return f"{home_of(code)}:{getattr(code, '__qualname__', f'<{type(code).__name__}>')}"


def home_of(code: object) -> str:
    return getattr(code, "__module__", None) or "builtins"


def short_name(code: Any) -> str:
    """What stays the same if the code moves to another module or function."""
    return reference_of(code).replace(":", ".").rpartition(".")[2]


def find_code(given: str | Callable[..., Any], kind: str) -> Any:
    """The class or function that `module:Name` names."""
    if not isinstance(given, str):
        return given
    module, colon, path = given.partition(":")
    if not colon:
        raise UsageError(f"Name the {kind} as my_module:Name, not as {given!r}.")
    found: Any = import_user_module(module)
    for name in path.split("."):
        if not hasattr(found, name):
            names = [key for key, x in vars(found).items() if callable(x) and key[0] != "_"]
            raise unknown(f"{kind} in {module}:", name, names)
        found = getattr(found, name)
    if not callable(found):
        raise UsageError(f"The {kind} {given} must be a class or a function.")
    return found


def find_stored_code(reference: str, run: Path, option: str, kind: type | None = None) -> Any:
    """A file may name the user's own code, or a subclass of `kind`, but not any function at all."""
    if "<" in reference:
        raise UsageError(
            f"This run's {option} {reference} has no name to import it by. Pass {option}= again."
        )
    check_stored_reference(reference, run, option)
    code = find_code(reference, option.removesuffix("s"))
    is_of_kind = kind and isinstance(code, type) and issubclass(code, kind)
    if not is_of_kind and not is_users_module(home_of(code), run):
        raise UsageError(
            f"This run names {reference}, which is not a class or a function of your own. If you "
            f"trust it, name it again: --{option} {reference}"
        )
    return code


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
