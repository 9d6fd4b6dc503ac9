"""Copies what is worth keeping of finished studies into this folder: collect.py studies/NAME ..."""

import shutil
import sys
from pathlib import Path

import pandas as pd
from PIL import Image

SEED = ["env", "variant", "seed"]


def collect(study):
    scores = pd.read_csv(study / "scores.csv", index_col=SEED)
    if (scores.status != "finished").any():
        sys.exit(f"{study} has runs that did not finish. Run it again first.")
    out = Path(__file__).parent / study.name
    (out / "figures").mkdir(parents=True, exist_ok=True)
    for name in ("summary.csv", "comparisons.csv", "robustness.csv"):
        if (study / name).exists():
            shutil.copy(study / name, out)
    for figure in study.glob("figures/*.png"):
        Image.open(figure).convert("RGB").quantize().save(out / "figures" / figure.name)

    episodes, training = (pd.read_csv(study / f"{name}.csv") for name in ("curves", "training"))
    curves = episodes.groupby([*SEED, "scheduled_step"], sort=False)[["return", "clipped_return"]]
    late = training[training.scheduled_step > training.scheduled_step.max() / 10]
    scores = scores.drop(columns=["seconds_to_solve", "wall_seconds", "folder"])
    scores = scores.join(curves.mean().groupby(SEED).mean().add_suffix("_over_training"))
    scores = scores.join(late.groupby(SEED).greedy_share.mean())
    scores.to_csv(out / "scores.csv", float_format="%.7g")
    curves.mean().round(1).to_csv(out / "curves.csv")


if __name__ == "__main__":
    for folder in sys.argv[1:]:
        collect(Path(folder))
