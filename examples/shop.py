"""A shop's rule of thumb, and a simulator. Run it to write sales.csv, a log of 500 such shops."""

import gymnasium as gym
import numpy as np


def reorder(row):
    """Two crates when the shelf runs low."""
    stock, _promotion = row
    return 2 if stock < 5 else 0


class Shop(gym.Env):
    """Each morning, order up to three crates of five. A promotion triples that day's demand."""

    observation_space = gym.spaces.Box(0, 20, (2,))
    action_space = gym.spaces.Discrete(4)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.stock = 5
        return self.next_morning(), {}

    def next_morning(self):
        self.promotion = self.np_random.random() < 0.3
        return np.float32([self.stock, self.promotion])

    def step(self, crates):
        shelf = min(20, self.stock + 5 * crates)
        demand = self.np_random.poisson(12 if self.promotion else 4)
        sold = min(shelf, demand)
        self.stock = shelf - sold
        profit = 5 * sold - 10 * crates - 0.5 * self.stock
        return self.next_morning(), profit, False, False, {"lost_units": demand - sold}


if __name__ == "__main__":
    import pandas as pd

    import valuerl

    # The managers overrule it on three days in ten.
    log = valuerl.record(reorder, Shop, episodes=500, max_steps=30, action_disturb=0.3)
    log = log.drop(columns="terminated")
    log.columns = ["store", "stock", "promotion", "crates", "profit"]
    days = pd.to_timedelta(log.groupby("store").cumcount(), "D")
    log.insert(0, "date", pd.Timestamp("2026-03-01") + days)
    log.sort_values(["date", "store"]).to_csv("sales.csv", index=False)
else:
    gym.register("Shop-v0", Shop, max_episode_steps=30)
