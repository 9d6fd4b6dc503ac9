"""Each command: one call into the library, and what to tell the user."""

import os
import shlex
import sys
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any

import valuerl
from valuerl.cli.options import given_settings, parse_env_kwargs, parse_wrappers
from valuerl.studies.catalog import study_text

Output = dict[str, Any]


def run_command(arguments: Namespace, emit: Callable[[Output], None]) -> int:
    with _quiet_stdout(arguments.json):
        output = COMMANDS[arguments.command](arguments)
    emit(output)
    return 1 if output.get("failed") else 0


def train(a: Namespace) -> Output:
    settings = given_settings(a, a.others)
    for name in settings.keys() & {"env", "out", "eval_env", "callback", "progress"}:
        raise valuerl.UsageError(f"--{name.replace('_', '-')} is no option of train.")
    return _finished(valuerl.train(a.target, out=a.out, **settings))


def resume(a: Namespace) -> Output:
    again = _given(a, "env algo network optimizer data baseline")
    again["wrappers"] = parse_wrappers(a.wrappers)
    return _finished(valuerl.resume(a.target, a.steps, **again))


def evaluate(a: Namespace) -> Output:
    from valuerl.evaluation.summary import describe_scores

    options = _given(a, "episodes seed state_noise noise_indices action_disturb max_steps")
    options |= _given(a, "baseline track")
    kwargs, options["wrappers"] = parse_env_kwargs(a.env_kwargs), parse_wrappers(a.wrappers)
    result = valuerl.evaluate(_policy(a), a.env, env_kwargs=kwargs, **options).to_dict()
    _say(*describe_scores(result))
    return result


def study(a: Namespace) -> Output:
    if a.print:
        print(text := study_text(a.target), end="")
        return {"text": text}
    result = valuerl.study(a.target, **_given(a, "out seeds steps workers ray"))
    _say(*result.findings, f"The report is {_shown(result.report)}")
    if result.failed:
        _say(f"{len(result.failed)} runs failed. The report says why.")
    failed = [entry.model_dump(exclude={"robustness"}) for entry in result.failed]
    paths = {"study": str(result.path), "report": str(result.report)}
    runs = {"failed": failed, "reused": [entry.folder for entry in result.reused]}
    return paths | _conclusions(result) | runs


def report(a: Namespace) -> Output:
    made = valuerl.report(a.target, a.out)
    _say(*made.findings, f"The report is {_shown(made.page)}")
    return {"report": str(made.page)} | _conclusions(made)


def watch(a: Namespace) -> Output:
    options = _given(a, "env episodes seed max_steps")
    recording = valuerl.watch(_policy(a), a.out, wrappers=parse_wrappers(a.wrappers), **options)
    scores = ", ".join(f"{score:,.5g}" for score in recording.returns)
    _say(f"Wrote {_shown(recording.path)}: {recording.frames:,} frames, scoring {scores}")
    if not recording.complete:
        _say("The video ends early, at its format's frame limit.")
    return {"video": str(recording.path), "returns": recording.returns, "frames": recording.frames}


def record(a: Namespace) -> Output:
    options = _given(a, "out episodes seed action_disturb max_steps")
    kwargs, options["wrappers"] = parse_env_kwargs(a.env_kwargs), parse_wrappers(a.wrappers)
    path = Path(valuerl.record(_policy(a), a.env, env_kwargs=kwargs, **options))
    _say(f"Wrote {_shown(path)}")
    return {"log": str(path)}


def export(a: Namespace) -> Output:
    path = valuerl.export(_policy(a), a.out)
    _say(f"Wrote {_shown(path)}. It agrees with the policy under ONNX Runtime.")
    return {"model": str(path)}


def drop_replay(a: Namespace) -> Output:
    valuerl.drop_replay(a.target)
    _say(f"Dropped the replay of {a.target}")
    return {"run": a.target}


COMMANDS: dict[str, Callable[[Namespace], Output]] = {
    "train": train,
    "resume": resume,
    "evaluate": evaluate,
    "study": study,
    "report": report,
    "watch": watch,
    "record": record,
    "export": export,
    "drop-replay": drop_replay,
}


def _conclusions(result: Any) -> Output:
    return {name: getattr(result, name) for name in ("summary", "findings", "decisions", "best")}


def _policy(a: Namespace) -> Any:
    """The target as it is, unless the user names code for it."""
    from valuerl.policy import opened

    return opened(a.target, a.network, a.algo) if a.network or a.algo else a.target


def _given(arguments: Namespace, names: str) -> dict[str, Any]:
    values = {name: getattr(arguments, name) for name in names.split()}
    return {name: value for name, value in values.items() if value is not None}


def _say(*lines: str) -> None:
    print(*lines, sep="\n", file=sys.stderr)


def _shown(path: Path) -> str:
    """As the user would type it."""
    short = path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path
    return shlex.quote(f"./{short}" if str(short).startswith("-") else str(short))


def _finished(run: "valuerl.Run") -> Output:
    path = _shown(run.path)
    commands = ("report", "export") if "estimate" in run.result else ("evaluate", "watch")
    _say(f"The run is in {path}. Next:", *(f"  valuerl {c} {path}" for c in commands))
    return {"run": str(run.path), **run.result}


@contextmanager
def _quiet_stdout(quiet: bool) -> Iterator[None]:
    """Send what environments print to standard error, also from native code and workers."""
    if not quiet:
        yield
        return
    sys.stdout.flush()
    original = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(original, 1)
        os.close(original)
