"""Draws our Atari returns and Q errors beside the paper's, from mutual-atari-small's scores."""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

HERE = Path(__file__).parent
GAMES = ["AirRaid", "Enduro", "Seaquest"]
VARIANTS = {"ddqn": "DDQN", "mutual-ddqn": "Mutual DDQN"}
MEASURES = {"final_clipped_return": "Clipped return", "q_bias": "Q error"}
PAPER = {  # Its tables 1 and 2, by game.
    "final_clipped_return": {"ddqn": [39, 323, 50], "mutual-ddqn": [119, 895, 101]},
    "q_bias": {"ddqn": [2.1, 8.2, 2.9], "mutual-ddqn": [0.4, 2.4, 0.8]},
}

scores = pd.read_csv(HERE / "mutual-atari-small/scores.csv").set_index(["env", "variant"])
figure, panels = plt.subplots(len(MEASURES), len(GAMES), figsize=(9, 5), layout="constrained")
for row, (measure, label) in zip(panels, MEASURES.items(), strict=True):
    row[0].set_ylabel(label)
    for k, (axes, game) in enumerate(zip(row, GAMES, strict=True)):
        for shift, (variant, name) in zip((-0.2, 0.2), VARIANTS.items(), strict=True):
            seeds = scores[measure].sort_index()[f"ALE/{game}-v5", variant]
            heights = PAPER[measure][variant][k], seeds.mean()
            axes.bar([shift, 1 + shift], heights, 0.38, label=name)
            (dots,) = axes.plot(np.full(len(seeds), 1 + shift), seeds, "k.", clip_on=False)
        axes.set_xticks(
            [0, 1], ["The paper\n5M steps", f"Ours\n{scores.steps.min() // 1000}k steps"]
        )
        axes.set_title(game)
        axes.spines[["top", "right"]].set_visible(False)
names = [*VARIANTS.values(), "A seed"]
figure.legend([*axes.containers, dots], names, ncols=3, loc="outside upper center")
figure.savefig(HERE / "beside_paper.png", dpi=110)
