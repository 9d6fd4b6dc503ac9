"""Business decisions in real units, each small enough to solve exactly.

A task lists the outcomes of each action. The simulator and the solver both read that one list.
"""

from bisect import bisect
from functools import cache
from itertools import accumulate, product

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from scipy import sparse, stats


@cache
def poisson(mean, most=60):
    """The chance of each count, with the far tail left out."""
    chances = stats.poisson.pmf(range(most), mean)
    return [(count, p) for count, p in enumerate(chances.tolist()) if p > 1e-12]


def mixed(*parts):
    return [(count, share * p) for share, mean in parts for count, p in poisson(mean)]


class Decision(gym.Env):
    """A state is a tuple with one of each of the `levels`. None is the end of the episode."""

    levels: tuple
    actions: int
    start: tuple
    days: int

    def __init__(self):
        low, high = (np.float32([end(x) for x in self.levels]) for end in (min, max))
        self.observation_space = spaces.Box(low, high)
        self.action_space = spaces.Discrete(self.actions)

    @classmethod
    def outcomes(cls, state, action):
        """Each outcome's chance, reward and next state."""
        raise NotImplementedError

    @staticmethod
    def rule(state):
        """What someone would do without a solver."""
        raise NotImplementedError

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state, self.day = self.start, 0
        return np.float32(self.state), {}

    def step(self, action):
        cumulative, outcomes = self._lottery(self.state, int(action))
        _, reward, following = outcomes[bisect(cumulative, self.np_random.random())]
        self.state, self.day = following or self.state, self.day + 1
        return np.float32(self.state), float(reward), following is None, self.day == self.days, {}

    @classmethod
    @cache
    def _lottery(cls, state, action):
        outcomes = list(cls.outcomes(state, action))
        return list(accumulate(p for p, _, _ in outcomes[:-1])), outcomes

    @classmethod
    @cache
    def _tables(cls):
        states = list(product(*cls.levels))
        index = {state: i for i, state in enumerate(states)}
        rewards, moves = np.zeros(len(states) * cls.actions), []
        for row, (state, action) in enumerate(product(states, range(cls.actions))):
            for p, reward, following in cls.outcomes(state, action):
                rewards[row] += p * reward
                moves += [(p, row, index[following])] if following else []
        chances, *places = zip(*moves, strict=True)
        return states, rewards, sparse.csr_array((chances, places), (len(rewards), len(states)))

    @classmethod
    def worth(cls, act, careless=0.0):
        """The exact expected return of a policy, with a share of its actions `careless`."""
        states, rewards, moves = cls._tables()
        rows = np.arange(len(states)) * cls.actions + [act(np.float32(s)) for s in states]
        values = np.zeros(len(states))
        for _ in range(cls.days):
            q = rewards + moves @ values
            values = (1 - careless) * q[rows] + careless * q.reshape(len(states), -1).mean(1)
        return values[states.index(cls.start)]

    @classmethod
    def optimum(cls):
        return cls.worth(cls.expert())

    @classmethod
    @cache
    def expert(cls):
        """The best policy for the long run: the day is no part of the observation."""
        states, rewards, moves = cls._tables()
        q = np.zeros((len(states), cls.actions))
        for _ in range(3000):
            q = (rewards + moves @ q.max(1)).reshape(q.shape)
        best = dict(zip(states, q.argmax(1), strict=True))
        return lambda state: best[tuple(state.tolist())]


class Inventory(Decision):
    """Stock and units on their way. Orders come in threes, and one day in 20 has a rush."""

    levels, actions, start, days = (range(61), range(0, 31, 3)), 11, (25, 0), 100
    busy = 1.0  # Multiplies the demand.

    @classmethod
    def outcomes(cls, state, action):
        stock, arriving = state
        for demand, p in mixed((0.95, 5 * cls.busy), (0.05, 20 * cls.busy)):
            shelf, missed = max(0, stock - demand), max(0, demand - stock)
            dollars = 40 * (demand - missed) - 4 * shelf - 300 * missed - (100 if action else 0)
            yield p, dollars, (min(60, shelf + arriving), 3 * action)

    @staticmethod
    def rule(state):
        """At the reorder point for 95% service, top up by the economic order quantity."""
        return min(10, round((46 - sum(state)) / 3)) if sum(state) < 30 else 0


class BusierInventory(Inventory):
    busy = 1.6


class Staffing(Decision):
    """Tickets waiting and agents on duty, by the hour. An outage now and then floods the queue."""

    levels, actions, start, days = (range(41), range(1, 7)), 6, (4, 3), 120

    @classmethod
    def outcomes(cls, state, action):
        waiting, on_duty = state
        agents = action + 1
        for tickets, p in mixed((0.97, 5), (0.03, 24)):
            queue = max(0, waiting + tickets - 2 * on_duty)
            wages = 32 * agents + 45 * max(0, agents - on_duty)
            yield (
                p,
                -wages - 6 * min(queue, 40) - 400 * max(0, queue - 40),
                (min(queue, 40), agents),
            )

    @staticmethod
    def rule(state):
        """Enough agents for the mean load."""
        return 2


class Maintenance(Decision):
    """A pump's vibration in mm/s, and its hours of service. Run gently, run hard, oil or renew."""

    levels, actions, start, days = (range(16), range(0, 3001, 100)), 4, (0, 0), 150

    @classmethod
    def outcomes(cls, state, action):
        vibration, hours = state
        if action == 3:
            yield 1.0, -5_000, cls.start
        elif action == 2:
            yield 1.0, -600, (max(0, vibration - 5), hours)
        else:
            euros, wear = ((700, 0.3), (1_200, 0.9))[action]
            failure = (1 + action) * (0.0004 * vibration**2 + 0.03 * (hours / 3000) ** 3)
            yield failure, -25_000, cls.start
            for worse, p in poisson(wear):
                yield (1 - failure) * p, euros, (min(15, vibration + worse), min(3000, hours + 100))

    @staticmethod
    def rule(state):
        """Run hard, and renew at half of the vibration's range."""
        return 3 if state[0] >= 8 else 1


class Pricing(Decision):
    """Days and rooms left before an event. A guest booked past the last room is paid to leave."""

    levels, actions, start, days = (range(1, 31), range(1, 41)), 8, (30, 40), 30

    @classmethod
    def outcomes(cls, state, action):
        days, rooms = state
        price = 160 + 35 * action
        interest = 9 * np.exp(-price / (90 + 3 * (30 - days)))
        for booked, p in mixed((0.96, interest), (0.04, 4 * interest)):
            following = (days - 1, rooms - booked) if days > 1 and booked < rooms else None
            yield p, price * booked - 900 * max(0, booked - rooms), following

    @staticmethod
    def rule(state):
        """The one price at which the expected bookings fill the rooms."""
        return 3


for task in (Inventory, BusierInventory, Staffing, Maintenance, Pricing):
    gym.register(f"{task.__name__}-v0", task)
