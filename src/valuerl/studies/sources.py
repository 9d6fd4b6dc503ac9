"""The code behind some modules: the user's files, and the versions of released packages.

Imports are read from the source, so the answer doesn't depend on what has run so far.
"""

import ast
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, lru_cache
from hashlib import sha256
from importlib import metadata
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec, resolve_name
from pathlib import Path

ALWAYS_USED = ("gymnasium", "jax", "jaxlib", "numpy", "optax")
ENGINES = {"gymnasium.envs.box2d": "Box2D", "gymnasium.envs.mujoco": "mujoco"}
# Every other file of valuerl's counts as deciding what a run learns and scores.
NOT_LEARNING = (
    *("cli/", "reports/", "shipping/", "studies/", "__init__", "__main__", "errors"),
    *("interrupts", "runs/progress", "storage/files", "storage/folder"),
)


@dataclass
class Sources:
    files: dict[str, Path] = field(default_factory=dict)  # The user's, by module.
    versions: dict[str, str] = field(default_factory=dict)


def sources_of(modules: Iterable[str]) -> Sources:
    """A name that is no module is passed over, as `y` may be in `from x import y`."""
    found = Sources(versions={name: _version(name) for name in ALWAYS_USED})
    waiting, seen = [*modules], {"", "__main__"}
    while waiting:
        if (name := waiting.pop()) in seen:
            continue
        seen.add(name)
        top, parent = name.partition(".")[0], name.rpartition(".")[0]
        waiting += [parent, ENGINES.get(name, "")]
        if top in ("valuerl", "__main__", *ALWAYS_USED) or not (spec := _locate(top)):
            continue
        if (versions := _released(top, spec)) is not None:
            found.versions |= versions
        elif file := file_of(name):
            found.files[name] = file
            if file.suffix == ".py":
                waiting += _imports(file.read_bytes(), name if file.stem == "__init__" else parent)
    return found


def file_of(module: str) -> Path | None:
    spec = _locate(module)
    return Path(spec.origin) if spec and spec.origin and Path(spec.origin).is_file() else None


def source_digest(file: Path) -> str:
    return sha256(file.read_bytes().replace(b"\r\n", b"\n")).hexdigest()


@cache
def learning_code(package: Path = Path(__file__).parents[1]) -> dict[str, str]:
    files = {file.relative_to(package).as_posix(): file for file in package.rglob("*.py")}
    return {name: source_digest(files[name]) for name in files if not name.startswith(NOT_LEARNING)}


def _locate(name: str) -> ModuleSpec | None:
    """Without importing it, or the packages above it."""
    parent, _, last = name.rpartition(".")
    if not parent:
        with suppress(ValueError):  # It was made in memory.
            return find_spec(name)
        return None
    above = _locate(parent)
    return PathFinder.find_spec(last, [*((above and above.submodule_search_locations) or ())])


def _released(top: str, spec: ModuleSpec) -> dict[str, str] | None:
    """The versions that tell this package's code. None if only its source can."""
    place = Path(spec.origin or next(iter(spec.submodule_search_locations or ()), ""))
    if not {"site-packages", "dist-packages"} & {*place.parts}:
        standard = not place.is_absolute() or place.is_relative_to(sysconfig.get_path("stdlib"))
        return {} if standard and top in sys.stdlib_module_names else None
    return _installed_versions(top)


@cache
def _installed_versions(top: str) -> dict[str, str] | None:
    packages = [*map(metadata.distribution, _distributions().get(top, ()))]
    # `pip install .` changes the code and keeps the version. Conda marks all its packages so.
    from_source = any(
        package.read_text("direct_url.json") and "conda" not in str(package.read_text("INSTALLER"))
        for package in packages
    )
    return None if from_source or not packages else {p.name: p.version for p in packages}


_distributions = cache(metadata.packages_distributions)
_version = cache(metadata.version)


@lru_cache(1024)
def _imports(source: bytes, package: str) -> list[str]:
    names: list[str] = []
    with suppress(SyntaxError, ValueError):  # If it is ever imported, the run will say so.
        for node in ast.walk(ast.parse(source)):
            with suppress(ImportError):  # A relative import that leads out of every package.
                names += (resolve_name(name, package) for name in _imported_by(node))
    return names


def _imported_by(node: ast.AST) -> Iterator[str]:
    match node:
        case ast.Import(names):
            yield from (alias.name for alias in names)
        case ast.ImportFrom(module, names, level):
            base = "." * level + (f"{module}." if module else "")
            yield from (base + alias.name for alias in names)
        case ast.Call(function, [ast.Constant(str(name)), *_]):
            if ast.unparse(function).endswith(("import_module", "__import__")):
                yield name
        case ast.Constant(str(text)):
            yield from module_named_by(text)


def module_named_by(text: str) -> Iterator[str]:
    """The module of `my_module:Name`, as in an entry point."""
    module, _, name = text.partition(":")
    if name[:1].isidentifier() and all(map(str.isidentifier, module.split("."))):
        yield module
