"""Writes settings.md from the code. A test fails while the two differ."""

from pathlib import Path
from typing import get_args

from valuerl.agents import catalog
from valuerl.agents.rule import Rule
from valuerl.settings import recipes
from valuerl.settings.schema import Settings

INTRODUCTION = """# Settings

<!-- Written by docs/write_settings.py. -->

A setting has one name: `n_step` in Python and TOML, and `--n-step` on the command line. There,
switches are `--dueling`, `--dueling false` or `--no-dueling`, layers are `--hidden 64 64`, and
keywords are `--env-kwargs gravity=-5 enable_wind=true`. Counts may be written `1e6` or `1_000_000`.

Counts of steps are real environment transitions, summed over the parallel environments, so
`num_envs` changes no schedule and no update ratio. A run passes its budget by less than one round.

Explicit settings win over a preset, and a preset over the defaults. A setting that the run would
ignore is an error. A run's `run.json` holds every setting that it used.
"""
OWN = """
## Each algorithm's own

`valuerl train --algo NAME --help` lists them too. `auto` takes those of the algorithm that it
builds on. The [rules](rules.md) are {rules}.

| Setting | Meaning | Taken by | Unless set below |
|---|---|---|---|
"""
RULES = [algo for algo in recipes.ALGORITHMS if issubclass(catalog.built_in(algo), Rule)]
DEFAULTS = """
## Defaults

Defaults follow from the spaces, never from the environment's name. With a Box among its actions a
task is *image-box* if it has an image, and else *box*. Otherwise *image* has an image of 36×36 or
more, *grid* a smaller one, *tabular* only Discrete and MultiDiscrete observations and no memory,
and *vector* is the rest. Atari also defaults to `clip_rewards` and its id's `sticky_actions`, and
MinAtar to `sticky_actions` 0.1.
Percentages are shares of `steps`. The default warm-up is at most half of `steps`, except under a
preset. The default round is at most a quarter of the replay, and at most a given `eval_every`.
"""
IMPLIED = """
On *box*, `lambda-ac` and its kin [fit their updates to the budget](algorithms.md#lambda-ac).
Where no table sets `hidden`, `bcq` takes (64, 64) for up to 4 inputs without memory.
"""


def shown(value):
    if not isinstance(value, recipes.OfBudget):
        return str(value)
    least = f", at least {value.least}" if value.least > 1 else ""
    return f"{100 * value.share:.3g}%{least}" + (
        f", at most {value.most}" if value.most < 10**9 else ""
    )


def listed(algos):
    if set(RULES) <= set(algos):
        algos = ["rules", *(algo for algo in algos if algo not in RULES)]
    return ", ".join(algos)


def table(columns, names):
    rows = [["Setting", *columns], ["---"] * (len(columns) + 1)]
    for name in names:
        rows.append([f"`{name}`", *(shown(column.get(name, "")) for column in columns.values())])
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def recipe_table(columns):
    every = ("builds_on", *Settings.model_fields, *catalog.built_in_fields())
    return table(columns, [name for name in every if any(name in c for c in columns.values())])


def row(name, field, has_recipe=False, *more):
    derived = "Default:" in field.description or field.default is None
    default = "" if derived or has_recipe else f"`{field.default}`"
    cells = f"`{name}`", field.description.replace("|", "&#124;"), *more, default
    return f"| {' | '.join(cells)} |\n"


def own_settings():
    """Each field once, with the algorithms that take it."""
    takers = {}
    for algo in recipes.ALGORITHMS:
        for name, field in catalog.built_in(algo).model_fields.items():
            takers.setdefault(row(name, field, False, "{}"), []).append(algo)
    rows = (text.replace("{}", listed(algos)) for text, algos in takers.items())
    return OWN.format(rules=", ".join(RULES)) + "".join(rows)


def named_defaults():
    """What each class says itself, on top of its parent."""
    rows = []
    classes = [catalog.built_in(algo) for algo in recipes.ALGORITHMS]
    for cls in dict.fromkeys(parent for heir in classes for parent in catalog.lineage(heir)):
        own = dict(vars(cls).get("defaults", {}))
        kinds = {f" on *{kind}*": own.pop(kind) for kind in get_args(recipes.Kind) if kind in own}
        heirs = listed([catalog.name_of(heir) for heir in classes if issubclass(heir, cls)])
        for where, recipe in ({"": own} | kinds).items():
            values = [f"`{name}` {shown(x)}" for name, x in recipe.items() if x is not None]
            rows += [f"| {heirs}{where} | {', '.join(values)} |\n"] if values else []
    return "| Algorithms | Defaults. A later row wins |\n|---|---|\n" + "".join(rows)


def head_starts():
    alone = recipes.offline(0, has_amounts=False) | {"steps": "by the log's size"}
    return {
        "A log alone": alone | {"round_steps": "25, or 50 with a Box"},
        "A log and new steps": recipes.WITH_A_LOG,
        "`init`": recipes.WARM,
        "`auto` with `init`, on *vector*": recipes.WARM_AUTO["vector"],
    }


def page():
    text, group = INTRODUCTION, None
    for name, field in Settings.model_fields.items():
        if field.title != group:
            group = field.title
            text += f"\n## {group}\n\n| Setting | Meaning | Unless set below |\n|---|---|---|\n"
        in_recipes = name in recipes.SHARED or all(name in r for r in recipes.TEXTBOOK.values())
        text += row(name, field, in_recipes)
    text += own_settings()
    textbook = {"Any, unless set": recipes.SHARED, **recipes.TEXTBOOK}
    for title, content in [
        (DEFAULTS + "\n### Every algorithm", recipe_table(textbook)),
        ("\n### What a name adds", named_defaults() + IMPLIED),
        ("\n### What `auto` adds", recipe_table(recipes.AUTO)),
        ("\n### And when nothing fixes its budget", recipe_table(recipes.OPEN_ENDED)),
        ("\n### What a GRU changes, for algorithms with a replay", recipe_table(recipes.RECURRENT)),
        ("\n### With [a log or `init`](logs.md)", recipe_table(head_starts())),
        ("\n### Presets", recipe_table(recipes.PRESETS)),
    ]:
        text += f"{title}\n\n{content}"
    return text


if __name__ == "__main__":
    Path(__file__).with_name("settings.md").write_text(page(), encoding="utf-8")
