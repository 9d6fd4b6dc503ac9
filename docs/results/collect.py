"""Copies what is worth keeping of studies into this folder: collect.py studies/NAME ..."""

import shutil
import sys
import tarfile
from pathlib import Path

import pandas as pd
from PIL import Image

SEED = ["env", "variant", "seed"]
SHEETS = ["summary.csv", "comparisons.csv", "decisions.csv", "robustness.csv", "pooled.csv"]
PAIRS = ["tables/comparisons.md", "tables/decisions.md"]


def collect(study):
    # First, so that a folder which is no study's fails before the published one is replaced.
    planned = pd.read_csv(study / "scores.csv", index_col=SEED)
    finished = planned[planned.status == "finished"]
    scores = finished.drop(columns=["seconds_to_solve", "wall_seconds", "folder"])
    episodes = pd.read_csv(study / "curves.csv").groupby([*SEED, "scheduled_step"], sort=False)

    out = Path(__file__).parent / study.name
    shutil.rmtree(out, ignore_errors=True)
    (out / "figures").mkdir(parents=True)
    for name in (*SHEETS, *PAIRS):
        if (study / name).exists():
            shutil.copy(study / name, out)
    for figure in study.glob("figures/*.png"):
        Image.open(figure).convert("RGB").quantize().save(out / "figures" / figure.name)
    if len(finished) < len(planned):
        keep_records(study, finished.folder, out / "records.tar.xz")
    scores.to_csv(out / "scores.csv", float_format="%.7g")
    episodes[["return", "clipped_return"]].mean().round(1).to_csv(out / "curves.csv")


def keep_records(study, folders, file):
    """All but the weights of the finished runs, from which the study can go on elsewhere."""
    records = [
        x for run in folders for x in (study / run).rglob("*") if x.suffix in (".json", ".csv")
    ]
    with tarfile.open(file, "w:xz") as archive:
        for path in (study / "study.json", *sorted(records)):
            archive.add(path, path.relative_to(study.parent))


if __name__ == "__main__":
    for folder in sys.argv[1:]:
        collect(Path(folder).resolve())
