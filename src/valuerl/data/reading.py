"""From whatever the setting `data` takes to a log."""

import os
from pathlib import Path
from typing import Any

import pandas as pd

from valuerl.data.cells import read_cells
from valuerl.data.datasets import PREFIX, dataset_log, open_dataset
from valuerl.data.log import Log
from valuerl.data.table import table_log
from valuerl.errors import UsageError
from valuerl.settings.schema import Settings
from valuerl.spaces.described import Spaces
from valuerl.spaces.terms import folded

TABLE_SETTINGS = ("columns", "ignore", "decimal", "action_kind")


def read_log(data: Any, s: Settings, spaces: Spaces | None) -> Log:
    """In the spaces of the environment or the policy, if there is one."""
    if isinstance(data, str | os.PathLike):
        name = os.fspath(data)
        path = Path(name).expanduser()
        is_dataset = name.startswith(PREFIX) or os.path.isdir(path)  # noqa: PTH112 (Never raises.)
        data = open_dataset(name if name.startswith(PREFIX) else str(path)) if is_dataset else path
    if isinstance(data, Path | pd.DataFrame):
        names = {folded(role): name for role, name in (s.columns or {}).items()}
        return table_log(read_cells(data, s.decimal, names.get("episode", "episode")), s, spaces)
    for name in TABLE_SETTINGS:
        if getattr(s, name):
            raise UsageError(f"{name} applies only to a table, and this is a Minari dataset.")
    return dataset_log(data, spaces)
