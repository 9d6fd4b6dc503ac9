"""Settings as command-line options. Values stay text here: the settings validate them."""

import argparse
import ast
import json
import re
import tomllib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import pairwise
from typing import Any, Literal, NoReturn, get_args, get_origin

from valuerl.errors import UsageError, unknown
from valuerl.settings.environment import plain
from valuerl.settings.recipes import ALGORITHMS
from valuerl.settings.schema import Settings

_TRUTH = r"(?i)true|false|yes|no|on|off|[tfyn01]"
_KEYWORD = r"(?s)\w+=.*|\s*[\[{].*"
# What the words of an option look like, where it takes any number of them.
_WORDS = {
    "hidden": r"[\d\s,x()\[\]_]*",
    "noise_indices": r"\d+",
    "env_kwargs": _KEYWORD,
    "columns": r"(?s).+=.*|\s*\{.*",
    "ignore": r"(?s)(?!.*-v\d+$).*",
    "track": r"(?s)(?!.*-v\d+$).*",
    "wrappers": _KEYWORD + r"|[\w.]+:[\w.]+",
}


class Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        try:
            parsed = super().parse_known_args(args, namespace)
            swallowed = list(self._swallowed(args or []))
            if getattr(parsed[0], "target", "") is not None or len(swallowed) != 1:
                return parsed
            namespace = None
        except UsageError:
            # In `--dueling CartPole-v1`, argparse gives the target to the option before it.
            swallowed = list(self._swallowed(args or []))
            if len(swallowed) != 1:
                raise
        words = list(args)
        return super().parse_known_args([words.pop(swallowed[0]), *words], namespace)

    def _swallowed(self, words: list[str]) -> Iterator[int]:
        """The places of words that an option would take, though they don't look like its own."""
        pattern = None
        for place, word in enumerate(words):
            if word.startswith("-"):
                action = self._option_string_actions.get(word)
                pattern = action and (_TRUTH if action.nargs == "?" else _WORDS.get(action.dest))
            elif pattern and not re.fullmatch(pattern, word):
                yield place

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


def add_settings(parser: Parser, common: Any, words: Sequence[str]) -> None:
    """The algorithms' own settings need JAX, so help waits for them only if one is named."""
    groups = {"Common": common}
    for name, field in Settings.model_fields.items():
        if field.title not in groups:
            groups[str(field.title)] = parser.add_argument_group(field.title)
        _add_setting(groups[str(field.title)], name, field)
    pieces = [piece for word in words for piece in word.split("=", 1)]
    algo = dict(pairwise(pieces)).get("--algo", "auto")
    wants_help = not {"-h", "--help"}.isdisjoint(words)
    if words[:1] != ["train"] or (wants_help and algo == "auto"):
        return
    from valuerl.agents import catalog

    fields = catalog.find_algorithm(algo).model_fields if wants_help else catalog.built_in_fields()
    own = parser.add_argument_group(algo.replace("%", "%%"))
    for name, field in fields.items():
        _add_setting(own, name, field)
    parser.set_defaults(own_settings=list(fields))


def _add_setting(group: Any, name: str, field: Any) -> None:
    flag = "--" + name.replace("_", "-")
    flags, options = [flag], {"metavar": _metavar(name, field.annotation)}
    text = (field.description or "").replace("%", "%%")
    if field.annotation is bool:
        flags.append(f"--no-{flag[2:]}")
        options |= {"action": Switch, "nargs": "?"}
    elif name in _WORDS:
        options |= {"nargs": "+", "action": "extend"}
    elif name == "algo":
        text = f"auto (the default), {', '.join(ALGORITHMS)}, or my_module:MyAlgorithm."
    group.add_argument(*flags, dest=name, help=text, **options)


def given_settings(arguments: argparse.Namespace, others: list[str]) -> dict[str, Any]:
    """The settings given. `others` are the options that only a user's algorithm can know."""
    given = {name: getattr(arguments, name) for name in Settings.model_fields}
    given |= {name: _structured(getattr(arguments, name)) for name in arguments.own_settings}
    given["hidden"] = given["hidden"] and " ".join(given["hidden"])
    given["env_kwargs"] = parse_env_kwargs(given["env_kwargs"])
    given["columns"] = parse_columns(given["columns"])
    given["wrappers"] = parse_wrappers(given["wrappers"])
    words = [part for word in others for part in word.split("=", word.startswith("--"))]
    while words:
        flag = words.pop(0)
        if not flag.startswith("--"):
            raise UsageError(f"Unexpected argument {flag!r}. See `valuerl train --help`.")
        name = flag[2:].replace("-", "_")
        value = words.pop(0) if words and not words[0].startswith("--") else "true"
        if name == "env_kwargs":
            given[name] = parse_env_kwargs([value])
        elif value == "true" and _negates_a_field(name, given["algo"]):
            given[name.removeprefix("no_")] = False
        else:
            given[name] = _structured(value)
    return {name: value for name, value in given.items() if value is not None}


def _negates_a_field(name: str, algo: str | None) -> bool:
    if not name.startswith("no_") or ":" not in (algo or ""):
        return False
    from valuerl.agents import catalog

    fields = catalog.find_algorithm(str(algo)).model_fields
    return name not in fields and name.removeprefix("no_") in fields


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


def parse_columns(words: list[str] | None) -> dict[str, Any] | None:
    """From ROLE=NAME words, or as in JSON or TOML. A name stays text, whatever it looks like."""
    columns: dict[str, Any] = {}
    for word in words or ():
        role, equals, name = word.partition("=")
        if isinstance(whole := _structured(word), dict):
            columns |= whole
        elif equals:
            columns[role] = name
        else:
            raise UsageError(f"--columns takes ROLE=NAME, such as action=order, not {word!r}.")
    return columns or None


def parse_wrappers(words: list[str] | None) -> list[Any] | None:
    """From module:Name words, each followed by its KEY=VALUE words, or as in JSON or TOML."""
    if words is None:
        return None
    wrappers: list[Any] = []
    keywords: dict[str, Any] | None = None  # Of the last wrapper that was named.
    for word in words:
        if word.lstrip().startswith(("[", "{")):
            parsed, keywords = _json_or_text(word), None
            wrappers += parsed if isinstance(parsed, list) else [parsed]
        elif "=" not in word:
            wrappers.append({word: (keywords := {})})
        elif keywords is None:
            raise UsageError(f"In --wrappers, {word!r} must follow its wrapper's module:Name.")
        else:
            key, _, value = word.partition("=")
            keywords[key] = _json_or_text(value)
    return wrappers


def _structured(value: Any) -> Any:
    return _json_or_text(value) if isinstance(value, str) and value[:1] in "[{" else value


def _json_or_text(text: str) -> Any:
    # Python's spellings count too: the text "False" would be true.
    for parse in (json.loads, ast.literal_eval, _toml_table):
        with suppress(ValueError, SyntaxError, TypeError):
            return plain(parse(text))
    return text


def _toml_table(text: str) -> Any:
    return tomllib.loads(f"value = {text}")["value"] if text.startswith(("[", "{")) else text


def _metavar(name: str, annotation: Any) -> Any:
    named = {"algo": "NAME", "env_kwargs": "KEY=VALUE", "hidden": "WIDTH"}
    named |= {"wrappers": "MODULE:NAME|KEY=VALUE", "network": "MODULE:NAME", "optimizer": "NAME"}
    named |= {"data": "FILE", "columns": "ROLE=NAME", "ignore": "NAME", "track": "KEY"}
    named |= {"init": "RUN", "baseline": "MODULE:NAME|random"}
    kinds = [annotation, *get_args(annotation)]
    choices = [word for kind in kinds if get_origin(kind) is Literal for word in get_args(kind)]
    number = "N" if annotation is int or name == "target_period" else "X"
    if choices and get_origin(annotation) is not Literal and type(None) not in kinds:
        choices.insert(0, number)
    return named.get(name) or "|".join(choices) or ("BOOL" if annotation is bool else number)
