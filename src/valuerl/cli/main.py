"""The `valuerl` command."""

import io
import json
import sys
from collections.abc import Sequence

from valuerl.cli.parser import build_parser
from valuerl.errors import RunError, UsageError


def main(argv: Sequence[str] | None = None) -> int:
    """Messages go to standard error. An exception from the user's own code keeps its traceback."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        # TOML is UTF-8 in any locale. Standard error already escapes what it can't encode.
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    try:
        parser, commands = build_parser(sys.argv[1:] if argv is None else argv)
        arguments, others = parser.parse_known_args(argv)
        if arguments.command is None:
            if others:
                parser.refuse(others[0])
            parser.print_help()
            return 0
        if others and arguments.command != "train":
            commands[arguments.command].refuse(others[0])
        arguments.others = others

        from valuerl.cli.commands import run_command

        return run_command(arguments, _print_json if arguments.json else lambda _: None)
    except (UsageError, RunError) as error:
        print("valuerl:", error, *getattr(error, "__notes__", ()), file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
    except KeyboardInterrupt as interrupt:
        print("valuerl: Stopped.", *getattr(interrupt, "__notes__", ()), file=sys.stderr)
        return 128 + getattr(interrupt, "number", 2)


def _print_json(content: object) -> None:
    print(json.dumps(content))
