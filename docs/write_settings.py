"""Writes settings.md from the code. A test fails while the two differ."""

from pathlib import Path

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
DEFAULTS = """
## Defaults

Defaults follow from the spaces, never from the environment's name. With Box actions a task is
*image-box* if it has an image, and else *box*. Otherwise *image* has an image of 36×36 or more,
*grid* a smaller one, *tabular* only Discrete and MultiDiscrete observations, and *vector* is the
rest. Atari also defaults to `clip_rewards` and its id's `sticky_actions`, and MinAtar to
`sticky_actions` 0.1.
Percentages are shares of `steps`. The default warm-up is at most half of `steps`.
"""


def shown(value):
    if not isinstance(value, recipes.OfBudget):
        return str(value)
    least = f", at least {value.least}" if value.least > 1 else ""
    return f"{value.share:.0%}{least}" + (f", at most {value.most}" if value.most < 10**9 else "")


def table(columns, names):
    rows = [["Setting", *columns], ["---"] * (len(columns) + 1)]
    for name in names:
        rows.append([f"`{name}`", *(shown(column.get(name, "")) for column in columns.values())])
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def recipe_table(columns):
    names = [
        name
        for name in ("base", *Settings.model_fields)
        if any(name in c for c in columns.values())
    ]
    return table(columns, names)


def page():
    text, group = INTRODUCTION, None
    for name, field in Settings.model_fields.items():
        if field.title != group:
            group = field.title
            text += f"\n## {group}\n\n| Setting | Meaning | Unless set below |\n|---|---|---|\n"
        derived = "Default:" in field.description or field.default is None
        in_recipes = name in recipes.SHARED or all(name in r for r in recipes.TEXTBOOK.values())
        default = "" if derived or in_recipes else f"`{field.default}`"
        text += f"| `{name}` | {field.description.replace('|', '&#124;')} | {default} |\n"
    textbook = {kind: recipes.SHARED | recipe for kind, recipe in recipes.TEXTBOOK.items()}
    named = {name: recipe for name, recipe in recipes.ALGORITHMS.items() if recipe}
    for title, columns in [
        (DEFAULTS + "\n### Every algorithm", textbook),
        ("\n### What `auto` adds", recipes.AUTO),
        ("\n### What a name adds", named),
        ("\n### Presets", recipes.PRESETS),
    ]:
        text += f"{title}\n\n{recipe_table(columns)}"
    return text


if __name__ == "__main__":
    Path(__file__).with_name("settings.md").write_text(page(), encoding="utf-8")
