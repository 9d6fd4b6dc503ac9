"""Settings as command-line options. Values stay text here: the settings validate them."""

import argparse
import ast
import json
from contextlib import suppress
from typing import Any, Literal, NoReturn, get_args, get_origin

from valuerl.errors import UsageError, unknown
from valuerl.settings.recipes import ALGORITHMS
from valuerl.settings.schema import Settings


class Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message[0].upper()}{message[1:]}. See `{self.prog} --help`.")

    def _check_value(self, action: argparse.Action, value: Any) -> None:
        if action.choices is not None and value not in action.choices:
            raise unknown(action.dest, value, action.choices)

    def refuse(self, argument: str) -> NoReturn:
        if argument.startswith("-"):
            raise unknown("option", argument.partition("=")[0], self._option_string_actions)
        self.error(f"unexpected argument {argument!r}")


class Switch(argparse.Action):
    """--name, --name false, or --no-name."""

    def __call__(self, parser: Any, namespace: Any, value: Any, option: str | None = None) -> None:
        negated = option == self.option_strings[1]
        if negated and value is not None:
            raise UsageError(f"{option} takes no value, and got {value!r}.")
        setattr(namespace, self.dest, not negated if value is None else value)


def add_settings(parser: Parser, common: Any) -> None:
    groups = {"Common": common}
    for name, field in Settings.model_fields.items():
        title, flag = str(field.title), "--" + name.replace("_", "-")
        if title not in groups:
            groups[title] = parser.add_argument_group(title)
        flags, options = [flag], {"metavar": _metavar(name, field.annotation)}
        text = str(field.description).replace("%", "%%")
        if field.annotation is bool:
            flags.append(f"--no-{flag[2:]}")
            options |= {"action": Switch, "nargs": "?"}
        elif name in ("hidden", "env_kwargs"):
            options |= {"nargs": "+", "action": "extend"}
        elif name == "algo":
            text = f"auto (the default), {', '.join(ALGORITHMS)}, or my_module:MyRule."
        groups[title].add_argument(*flags, dest=name, help=text, **options)


def given_settings(arguments: argparse.Namespace, others: list[str]) -> dict[str, Any]:
    """The settings given. `others` are the options that only a custom rule can know."""
    given = {name: getattr(arguments, name) for name in Settings.model_fields}
    given["hidden"] = given["hidden"] and " ".join(given["hidden"])
    given["env_kwargs"] = parse_env_kwargs(given["env_kwargs"])
    words = [part for word in others for part in word.split("=", word.startswith("--"))]
    while words:
        flag = words.pop(0)
        if not flag.startswith("--"):
            raise UsageError(f"Unexpected argument {flag!r}. See `valuerl train --help`.")
        name = flag[2:].replace("-", "_")
        value = words.pop(0) if words and not words[0].startswith("--") else "true"
        if name == "env_kwargs":
            given[name] = parse_env_kwargs([value])
        else:
            given[name] = _json_or_text(value) if value.startswith(("[", "{")) else value
    return {name: value for name, value in given.items() if value is not None}


def parse_env_kwargs(words: list[str] | None) -> dict[str, Any] | None:
    """From KEY=VALUE words, or from a JSON object."""
    if words is None:
        return None
    kwargs: dict[str, Any] = {}
    for word in words:
        key, equals, value = word.partition("=")
        if isinstance(whole := _json_or_text(word), dict):
            kwargs |= whole
        elif equals and key.isidentifier():
            kwargs[key] = _json_or_text(value)
        else:
            raise UsageError(f"--env-kwargs takes KEY=VALUE or a JSON object, not {word!r}.")
    return kwargs


def _json_or_text(text: str) -> Any:
    # Python's spellings count too: the text "False" would be true.
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError):
            return json.loads(json.dumps(parse(text), default=str))
    return text


def _metavar(name: str, annotation: Any) -> Any:
    named = {"algo": "NAME", "env_kwargs": "KEY=VALUE", "hidden": "WIDTH", "alpha": "X|auto"}
    kinds = [annotation, *get_args(annotation)]
    choices = [word for kind in kinds if get_origin(kind) is Literal for word in get_args(kind)]
    number = "N" if annotation is int or name == "target_period" else "X"
    return named.get(name) or "|".join(choices) or ("BOOL" if annotation is bool else number)
