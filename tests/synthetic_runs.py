"""Run and study folders with chosen scores, written without any training."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from valuerl.reports.manifest import Disturbance, Entry, Manifest
from valuerl.storage.logs import Logs

PERIOD = 1000
SPACES = {
    "leaves": [{"path": [], "kind": "vector", "shape": [4], "dtype": "float32"}],
    "actions": {"sizes": [2], "starts": [0], "shape": [], "masked": False, "kind": "discrete"},
}


def scored(mean: float, q_bias: float | None = 1.0) -> dict[str, Any]:
    return {
        "returns": [mean - 3, mean + 3],
        "mean_return": mean,
        "mean_clipped_return": mean / 10,
        "q_bias": q_bias,
        "q_bias_share": 1.0,
        "capped_episodes": 0,
        "protocol": "Synthetic; greedy",
    }


def write_run(
    folder: Path,
    curve: Sequence[float] = (10, 50, 120),
    final: float | None = 100.0,
    *,
    seed: int = 0,
    finished: bool = True,
    solved_at: float | None = 100.0,
    episodes: int = 2,
    q_bias: float | None = 1.0,
    pace: float = 1.0,
    notes: Sequence[str] = (),
    **settings: Any,
) -> None:
    """Evaluation k, at k × PERIOD + seed steps and k × pace seconds, has the mean curve[k − 1]."""
    folder.mkdir(parents=True)
    budget = len(curve) * PERIOD
    defaults = {"algo": "dqn", "base": "dqn", "steps": budget, "seed": seed, "eval_every": PERIOD}
    settings = defaults | {"eval_episodes": episodes} | settings
    record = {"format": 1, "env": "Toy-v0", "env_name": "Toy-v0", "protocol": "Synthetic"}
    record |= {"solved_at": solved_at, "settings": settings, "spaces": SPACES}
    (folder / "run.json").write_text(json.dumps(record | {"versions": {"valuerl": "0.1.0"}}))
    logs = Logs(folder, {})
    offsets = 2 * np.arange(episodes) - (episodes - 1)
    for k, mean in enumerate(map(float, curve), 1):
        steps = k * PERIOD + seed, k * PERIOD
        greedy = 1 - 0.7 / k**0.5
        logs.add("training", [(*steps, k, 3, mean - 5, mean / 10, 0.5, 2.0, 0.3, greedy, None)])
        logs.add("timing", [(steps[0], k * pace)])
        if settings["eval_every"]:
            bias = (None, 0) if q_bias is None else (q_bias * len(curve) / k, 50)
            rows = [(e, mean + d, mean / 10, 50, 0, *bias, 50) for e, d in enumerate(offsets)]
            logs.add("evaluations", [(*steps, 0, *row) for row in rows])
    logs.flush()
    if finished:
        result = {"steps": budget + seed, "wall_seconds": len(curve) * pace, "notes": list(notes)}
        result["final"] = None if final is None else scored(final, q_bias)
        (folder / "result.json").write_text(json.dumps(result))


class Study:
    """Collects runs, and keeps study.json in step with them."""

    def __init__(self, path: Path, name: str = "Toy study") -> None:
        path.mkdir(parents=True, exist_ok=True)
        self.path, self.manifest = path, Manifest(name=name, runs=[])

    def plan(self, variant: str, seed: int = 0, env: str = "Toy-v0", **fields: Any) -> Entry:
        """List a run without writing its folder."""
        fields.setdefault("folder", f"runs/{len(self.manifest.runs)}")
        self.manifest.runs.append(Entry(env=env, variant=variant, seed=seed, **fields))
        return self.manifest.runs[-1]

    def add(self, variant: str, seed: int = 0, env: str = "Toy-v0", **run: Any) -> Entry:
        entry = self.plan(variant, seed, env)
        write_run(self.path / entry.folder, seed=seed, **run)
        return entry

    def add_seeds(self, variant: str, finals: Sequence[float], **run: Any) -> list[Entry]:
        return [self.add(variant, seed, final=float(f), **run) for seed, f in enumerate(finals)]

    def sweep(self, entry: Entry, kind: Any, returns: dict[float, float]) -> None:
        for level, mean in returns.items():
            file = f"{kind}-{level}.json"
            (self.path / entry.folder / file).write_text(json.dumps(scored(mean)))
            entry.robustness.append(Disturbance(kind=kind, level=level, file=file))

    def save(self) -> Path:
        self.manifest.write(self.path)
        return self.path
