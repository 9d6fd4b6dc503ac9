"""The commands and their options."""

import argparse
from collections.abc import Sequence
from typing import Any

import valuerl
from valuerl.cli.options import Parser, add_settings
from valuerl.studies.catalog import builtin_names

ENV_HELP = "A Gymnasium id, such as LunarLander-v3, ALE/Seaquest-v5 or my_module:MyEnv-v0."
AGAIN_HELP = "The environment, if it is not the run's own or lies in a module elsewhere."


class _Version(argparse.Action):
    def __call__(self, parser: Any, *_: Any, **__: Any) -> None:
        print("valuerl", valuerl.__version__)
        parser.exit()


def build_parser(words: Sequence[str]) -> tuple[Parser, dict[str, Parser]]:
    parser = Parser(prog="valuerl", description=valuerl.__doc__)
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    subparsers = parser.add_subparsers(dest="command", metavar="COMMAND")

    def command(name: str, text: str, target: str, target_help: str, more: str = "") -> Any:
        usage = f"valuerl {name} {target} [options]"
        sub = subparsers.add_parser(name, help=text, description=f"{text} {more}", usage=usage)
        sub.prog = f"valuerl {name}"
        has_data = name == "train" and any(word.partition("=")[0] == "--data" for word in words)
        sub.add_argument(
            "target", metavar=target, help=target_help, nargs="?" if has_data else None
        )
        sub.add_argument("--json", action="store_true", help="Print the result as one JSON object.")
        return sub

    defaults = "Defaults follow from the spaces and the algorithm, and are saved in run.json."
    train = command(
        "train", "Train an agent.", "ENV", f"{ENV_HELP} With --data, optional.", defaults
    )
    common = train.add_argument_group("Common")
    common.add_argument(
        "--out", metavar="DIR", help="The run's folder. Default: a new one in runs/."
    )
    add_settings(train, common, list(words))
    train.epilog = "For an algorithm's own settings: valuerl train --algo NAME --help"

    def add_list(sub: Parser, flag: str, metavar: str, text: str) -> None:
        sub.add_argument(flag, nargs="+", action="extend", metavar=metavar, help=text)

    def add_wrappers(sub: Parser, text: str = "The wrappers, in place of the run's own.") -> None:
        add_list(sub, "--wrappers", "MODULE:NAME", text)

    def add_code(sub: Parser, names: str = "algo network") -> None:
        for name in names.split():
            text = f"The run's own {name}, if it lies in a module elsewhere."
            sub.add_argument(f"--{name}", metavar="MODULE:NAME", help=text)

    run = "RUN", "A run's folder."
    resume = command("resume", "Continue a run, or make it longer.", *run)
    resume.add_argument(
        "--steps",
        metavar="TOTAL",
        help="A new, fixed budget. A decay over the whole budget stretches with it.",
    )
    resume.add_argument("--env", help="The run's environment, if it lies in a module elsewhere.")
    add_code(resume, "algo network optimizer baseline")
    resume.add_argument("--data", metavar="FILE", help="The run's log, if it has moved.")
    add_wrappers(resume, "The run's wrappers, if they lie in a module elsewhere.")

    def add_playing(command: Parser, episodes: int, may_alter: bool = True) -> None:
        command.add_argument("--episodes", metavar="N", help=f"Default: {episodes}.")
        command.add_argument("--seed", metavar="N", help="Default: 0.")
        command.add_argument("--max-steps", metavar="N", help="Cut episodes at this length.")
        command.add_argument("--env", help=AGAIN_HELP)
        if may_alter:
            add_list(command, "--env-kwargs", "KEY=VALUE", "Passed to it.")
            command.add_argument("--action-disturb", metavar="P", help="Chance of a random action.")
        add_wrappers(command)
        add_code(command)

    player = "RUN", "A run's folder, or a baseline: random, or my_module:function with --env."
    evaluate = command("evaluate", "Score a run's policy on fresh episodes.", *player)
    evaluate.add_argument(
        "--baseline", metavar="MODULE:NAME|random", help="Plays the same episodes, to compare."
    )
    add_list(evaluate, "--track", "KEY", "Keys of info to sum. Default: the run's.")
    add_playing(evaluate, episodes=100)
    evaluate.add_argument("--state-noise", metavar="S", help="Scale observations by 1 + U(−S, S).")
    add_list(evaluate, "--noise-indices", "I", "The noisy components. Default: all.")

    study = command(
        "study",
        "Run variants over environments and seeds, and report on them.",
        "FILE_OR_NAME",
        f"A TOML file, or one of {', '.join(builtin_names())}.",
        "Running it again continues it.",
    )
    study.add_argument("--out", metavar="DIR", help="The study's folder. Default: studies/NAME.")
    study.add_argument("--seeds", metavar="N", help="Use seeds 0 to N − 1.")
    study.add_argument("--steps", metavar="N", help="Another budget, with schedules to scale.")
    study.add_argument("--workers", metavar="N", help="Runs at a time. Default: one a core.")
    study.add_argument("--ray", metavar="ADDRESS", help="Run on this Ray cluster.")
    study.add_argument("--print", action="store_true", help="Only print the study's file.")

    report = command("report", "Write a report.", "RUN_OR_STUDY", "A folder, finished or not.")
    report.add_argument("--out", metavar="DIR", help="Where to write. Default: that folder.")

    watch = command("watch", "Film the policy playing, beside its Q-values.", *player)
    watch.add_argument("--out", metavar="FILE", help="A .gif or .mp4. Default: RUN/watch.gif.")
    add_playing(watch, episodes=1, may_alter=False)

    record = command("record", "Log a policy's or a baseline's steps, for --data.", *player)
    record.add_argument(
        "--out", metavar="FILE", required=True, help="A new .csv or .parquet, or minari:ID."
    )
    add_playing(record, episodes=100)

    export = command("export", "Write the policy as an ONNX model, and check it.", *run)
    export.add_argument(
        "--out", metavar="FILE", default="policy.onnx", help="Default: %(default)s."
    )
    add_code(export)

    command("drop-replay", "Free the disk that a finished run's replay takes.", *run)
    return parser, subparsers.choices
