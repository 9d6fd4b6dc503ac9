"""Any Python value as plain data that is the same in every process, for hashing.

A pickle won't do: it varies with line numbers, the order of sets and the identity of classes.
"""

import copyreg
import dis
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cached_property, reduce
from hashlib import file_digest, sha256
from pathlib import Path, PurePath
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

import gymnasium as gym

from valuerl.studies.sources import module_named_by

# What Python and its libraries note in a class, and that doesn't change what it does.
_BOOKKEEPING = {
    *("__dict__", "__doc__", "__firstlineno__", "__module__", "__weakref__", "__slotnames__"),
    *("__annotations__", "__annotate_func__", "__annotations_cache__", "__dataclass_fields__"),
    *("__orig_bases__", "__parameters__", "_abc_impl"),
}


class Describer:
    """What can be imported is told by its name, and its module is noted.

    What a script or a notebook defines is told by its content, as a worker receives it. So an edit
    elsewhere in the script, such as more seeds, changes nothing.
    """

    def __init__(self) -> None:
        self.modules: set[str] = set()
        self._seen: dict[int, tuple[int, object]] = {}  # Holding each keeps its id from reuse.
        self._in_code = False

    def __call__(self, value: Any) -> Any:
        match value:
            case str() | PurePath():
                return self._text(str(value))
            case None | int() | float() | complex():
                return repr(value)
            case bytes() | bytearray():
                return sha256(value).hexdigest()
            case ModuleType():
                self.modules.add(value.__name__)
                return ["module", value.__name__]
            case CodeType():
                return self._code(value)
        if type(value) is tuple:
            return ["tuple", *map(self, value)]
        if type(value) in (set, frozenset):
            return ["set", *map(self, sorted(value, key=repr))]
        if _is_importable(value):
            self.modules.add(value.__module__)
            return ["name", value.__module__, value.__qualname__]
        if id(value) in self._seen:
            return ["again", self._seen[id(value)][0]]
        self._seen[id(value)] = len(self._seen), value
        was_in_code, self._in_code = self._in_code, self._in_code or _is_code(value)
        described = [type(value).__name__, *map(self, _parts(value))]
        self._in_code = was_in_code
        return described

    def _text(self, text: str) -> Any:
        self.modules.update(module_named_by(text))
        # A file that a keyword names is data, such as a map. One that code names may be a log.
        if self._in_code or not os.path.isfile(text):  # noqa: PTH113 (Path's raises on long text.)
            return repr(text)
        with suppress(PermissionError), Path(text).open("rb") as file:
            return [text, file_digest(file, "sha256").hexdigest()]
        return repr(text)

    def _code(self, code: CodeType) -> Any:
        module = ""
        for step in dis.get_instructions(code):
            if step.opname == "IMPORT_NAME":
                self.modules.add(module := step.argval)
            elif step.opname == "IMPORT_FROM":
                self.modules.add(f"{module}.{step.argval}")
        names = code.co_names, code.co_varnames
        return self((code.co_code, code.co_exceptiontable, code.co_consts, names))


def _is_code(value: object) -> bool:
    return isinstance(value, type | FunctionType)


def _is_importable(value: Any) -> bool:
    with suppress(AttributeError, KeyError, TypeError):
        module, path = sys.modules[value.__module__], value.__qualname__.split(".")
        return value.__module__ != "__main__" and reduce(getattr, path, module) is value
    return False


def _parts(value: Any) -> list[Any]:
    match value:
        case type():
            own = {name: x for name, x in vars(value).items() if name not in _BOOKKEEPING}
            return [value.__name__, value.__bases__, *sorted(own.items())]
        case FunctionType():
            code, scope = value.__code__, value.__globals__
            used = [(name, scope[name]) for name in _globals_of(code) if name in scope]
            return [code, value.__defaults__, value.__kwdefaults__, value.__closure__, *used]
        case CellType():
            with suppress(ValueError):
                return [value.cell_contents]
            return []
        case staticmethod() | classmethod():
            return [value.__func__]
        case property():
            return [value.fget, value.fset]
        case cached_property():
            return [value.func]
        case gym.Space():  # Without the state of its sampler.
            return [type(value), *(item for item in vars(value).items() if item[0] != "_np_random")]
    if type(value) is list:
        return value
    if isinstance(value, Mapping) and type(value).__module__ == "builtins":
        return [*value.items()]
    with suppress(TypeError):  # What can't be pickled, such as a lock, has no content to tell.
        reducer = copyreg.dispatch_table.get(type(value))
        recipe = reducer(value) if reducer else value.__reduce_ex__(4)
        return [list(part) if isinstance(part, Iterator) else part for part in recipe]
    return []


def _globals_of(code: CodeType) -> Iterator[str]:
    steps = dis.get_instructions(code)
    yield from (step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME"))
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _globals_of(constant)
