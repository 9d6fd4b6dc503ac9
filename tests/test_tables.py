"""Reading logs. Nothing here trains."""

import io
from pathlib import Path

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st

import valuerl
from valuerl import UsageError
from valuerl.data import cells, log
from valuerl.data.reading import read_log
from valuerl.envs.base import spaces_of
from valuerl.settings.schema import Settings

CLEAN = """episode,stock,price,action,reward,terminated
1,10,1.5,hold,-0.25,0
1,8,2.25,order,1200.5,0
1,20,2.5,hold,3,1
2,4,1.75,order,-7,0
2,15,1.25,,,
"""
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")


def read(text, known=None, **given):
    Path("log.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    return read_log("log.csv", Settings(**given), known)


def transitions(found):
    (seen,), ends = found.steps.observation, np.flatnonzero(~found.steps.first)
    columns = seen[ends - 1], found.action[ends], found.steps.reward[ends], seen[ends]
    return [*zip(*(x.tolist() for x in (*columns, found.steps.terminated[ends])), strict=True)]


def test_a_table_becomes_its_transitions():
    found = read(CLEAN)
    assert found.spaces.terms.columns == ("stock", "price")
    assert found.spaces.terms.choices == (("", ("hold", "order")),)
    assert transitions(found) == [
        ([10, 1.5], 0, -0.25, [8, 2.25], False),
        ([8, 2.25], 1, 1200.5, [20, 2.5], False),
        ([20, 2.5], 0, 3, [20, 2.5], True),
        ([4, 1.75], 1, -7, [15, 1.25], False),
    ]
    assert found.returns.tolist() == [1203.25, -7]


def interleaved(text):
    header, *rows = text.splitlines()
    return "\n".join([header, *(rows[i] for i in (0, 3, 1, 4, 2))])


SAVED = {
    "semicolons": CLEAN.replace(",", ";"),
    "decimal commas": EUROPEAN,
    "thousands": EUROPEAN.replace("1200,5", "1.200,5"),
    "spaced thousands": EUROPEAN.replace("1200,5", "1\xa0200,5"),
    "quoted thousands": CLEAN.replace("1200.5", '"1,200.5"'),
    "tabs": CLEAN.replace(",", "\t"),
    "tabs and decimal commas": EUROPEAN.replace(";", "\t"),
    "a BOM and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "capitals": CLEAN.upper(),
    "one word in capitals": CLEAN.replace("hold,3", " HOLD ,3"),
    "empty rows": "\n,,,,,\n" + CLEAN.replace("\n2,4", "\n\n,,,,,\n2,4") + "\n\n",
    "spaces": CLEAN.replace(",", ", "),
    "an empty last column": CLEAN.replace("\n", ",\n"),
    "flags as words": CLEAN.replace(",0\n", ",FALSE\n").replace(",1\n", ",True\n"),
    "flags left out": CLEAN.replace(",0\n", ",\n"),
    "a minus sign": CLEAN.replace("-", "−"),
    "a comma in a name": EUROPEAN.replace("price", "price, net"),
    "sorted by date": interleaved(CLEAN),
    "a last row cut short": CLEAN.replace(",,,", ""),
    "a last row in full": CLEAN.replace(",,,", ",order,99,0"),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_table_as_people_save_it_reads_as_the_clean_one(name):
    assert transitions(read(SAVED[name])) == transitions(read(CLEAN))


def test_a_dataframe_and_parquet_read_as_the_file():
    frame = pd.read_csv(io.StringIO(CLEAN))
    for same in (frame, frame.convert_dtypes(), frame.astype({"action": "category"})[::1]):
        assert read_log(same, Settings(), None).digest == read(CLEAN).digest
    pytest.importorskip("pyarrow")
    frame.to_parquet("log.parquet")
    assert read_log("log.parquet", Settings(), None).digest == read(CLEAN).digest


@pytest.mark.parametrize("ids", [(2**60, 2**60 + 1), ("1.1", "1.10")])
def test_episodes_stay_apart_however_alike_their_ids_are(ids):
    text = CLEAN.replace("\n1,", f"\n{ids[0]},").replace("\n2,", f"\n{ids[1]},")
    assert read(text.replace("3,1\n", "3,0\n") + "\n").lengths.tolist() == [2, 1]


def test_the_episodes_may_be_a_dataframes_index():
    frame = pd.read_csv(io.StringIO(CLEAN)).assign(terminated=0).rename_axis("row")
    indexed = frame.set_index("episode", append=True)
    assert read_log(indexed, Settings(), None).digest == read_log(frame, Settings(), None).digest
    with pytest.raises(UsageError, match=r"row 0, column 'stock'.*several values"):
        read_log(frame.assign(stock=[[1, 2]] * 5), Settings(), None)


def test_a_mark_for_thousands_may_first_come_late_in_a_long_file():
    found = read("x;action;reward\n" + "1,234;0;1\n" * 300_000 + "1.200,5;1;1\n")
    assert found.steps.observation[0][[0, -1], 0] == pytest.approx([1.234, 1200.5])


def test_quotes_and_commas_in_a_note_dont_hide_the_separator():
    text = """x;action;reward;note\n1,5;a;1;"he said ""a, b"", ok"\n2,5;b;2;it's, 'x', y\n"""
    assert transitions(read(text, ignore=["note"])) == [([1.5], 0, 1, [2.5], False)]


def test_columns_and_ignore_take_the_users_names():
    text = (
        "Date,store,action,order,profit\n2024-01-01,a,5,3,1\n2024-01-02,a,6,0,2\n2024-01-03,a,7,,"
    )
    names = {"action": "Order", "reward": "profit", "episode": "store"}
    found = read(text, columns=names, ignore=["date"])
    assert found.spaces.terms.choices == (("", (0, 3)),)
    assert transitions(found) == [([5], 1, 1, [6], False), ([6], 0, 2, [7], False)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("1,8,", "\n1,,"), r"row 4, column 'stock': the cell is empty.*ignore"),
        (CLEAN.replace("1200.5", ""), r"row 3, column 'reward': the cell is empty"),
        (CLEAN.replace("order,-7", ",-7"), r"row 5, column 'action': the cell is empty"),
        (CLEAN.replace("2,4,", ",4,"), r"row 5, column 'episode'"),
        (CLEAN.replace("1,20,", "1,n/a,"), r"row 4, column 'stock': 'n/a' is not a number"),
        (interleaved(CLEAN).replace("2,4,", "2,few,"), r"row 3, column 'stock'.*\['stock'\]"),
        (CLEAN.replace("1,10,", "1,01.02.2024,"), r"row 2, column 'stock'.* a date.*ignore"),
        (CLEAN.replace("1,10,", "1,inf,"), r"row 2, column 'stock'.*too large"),
        (CLEAN.replace("reward", "profit"), r"no column 'reward'.*--columns reward=NAME"),
        (CLEAN.replace("terminated", "Done"), r"'Done' would be an observation.*terminated=Done"),
        (CLEAN.replace("price", "Stock"), r"two columns 'Stock'"),
        (CLEAN.replace("3,1\n", "3,2\n"), r"row 4, column 'terminated'.*neither true nor false"),
        ("x;action;reward\n1.234;0;1\n5;1;2\n", r"row 2, column 'x'.*thousands. Set decimal"),
        (EUROPEAN.replace("1,75", "1.75"), r"row 5, column 'price'.*decimal mark is ','"),
        (",x,action,reward\n0,1,0,1\n1,2,1,0\n", r"column 1 has no name"),
        ("x,action,reward\n1,5,0,1\n2,5,1,0\n", r"is no table"),
        (CLEAN.replace("2,4,", "2,4,5,"), r"is no table.* in line 5"),
        ("episode,x,action,reward\n1,1,0,1\n2,2,1,0\n", r"add a column terminated"),
        ("action,reward\n1,1\n0,1\n", r"no column left"),
        (CLEAN.splitlines()[0], r"has no rows"),
        (CLEAN.replace("hold", "hält").encode("cp1252"), r"not UTF-8"),
    ],
)
def test_a_fault_is_named_with_its_place(text, message):
    with pytest.raises(UsageError, match=message):
        read(text)


@pytest.mark.parametrize(("decimal", "value"), [(",", 1234), (".", 1.234)])
def test_decimal_settles_an_unclear_number(decimal, value):
    found = read("x;action;reward\n1.234;0;1\n5;1;2\n", decimal=decimal)
    assert found.steps.observation[0][0, 0] == np.float32(value)


def test_a_log_past_a_limit_is_refused_before_it_is_parsed(monkeypatch):
    assert log.MOST_ROWS > 10**7
    monkeypatch.setattr(pd, "read_csv", None)
    for module in (cells, log):
        monkeypatch.setattr(module, "MOST_ROWS", 4)
    with pytest.raises(UsageError, match="more than 4 rows"):
        read(CLEAN)
    monkeypatch.setattr(cells, "MOST_BYTES", 10)
    with pytest.raises(UsageError, match="larger than"):
        read(CLEAN)


def test_many_distinct_numbers_are_amounts_unless_action_kind_says_otherwise():
    frame = pd.DataFrame({"stamp": 1.8e9 + np.arange(41), "action": np.arange(41), "reward": 0})
    found = read_log(frame, Settings(), None)
    actions, (leaf,) = found.spaces.actions, found.spaces.leaves
    assert (actions.kind, actions.low, actions.high) == ("box", (0,), (39,))
    assert actions.to_env(found.action[1:]).tolist() == [*range(39 + 1)]
    assert leaf.real(found.steps.observation[0])[:, 0].tolist() == frame.stamp.tolist()
    assert read_log(frame, Settings(action_kind="discrete"), None).spaces.actions.size == 40


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a,b,action,reward\n1,2,0,1\n1,2,0,1", "needs 4 columns, and log.csv has 2"),
        ("a,b,c,d,action,reward\n1,2,3,4,2,1\n1,2,3,4,,", "row 2.*whole number from 0 to 1"),
        ("a,b,c,d,action,reward\n1,2,3,4,left,1\n1,2,3,4,,", "row 2.*'left' is not a number"),
    ],
)
def test_a_table_must_fit_its_environment(text, message):
    with pytest.raises(UsageError, match=message):
        read(text, spaces_of(gym.make("CartPole-v1")))


class Echo(gym.Env):
    """Draws its observations, reuses their arrays, and keeps what really happened."""

    def __init__(self, seen, actions, history):
        self.observation_space, self.action_space, self.history = seen, actions, history

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.seen = 0, self.look()
        return self.seen, {}

    def look(self):
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        return self.observation_space.sample()

    def step(self, action):
        self.time, reward = self.time + 1, float(np.float32(self.np_random.normal()))
        self.history[reward], self.seen = (self.seen, action), self.look()
        return self.seen, reward, bool(self.np_random.random() < 0.3), self.time == 3, {}


BOX = spaces.Box(np.float32([-0.4, 2]), np.float32([0.4, 7]))
SEEN = [BOX, spaces.Discrete(3, start=1), spaces.Dict(z=BOX, a=spaces.MultiDiscrete([2, 5]))]
SEEN += [spaces.Tuple([spaces.MultiBinary(2), spaces.Box(0, 9, (2, 2), np.int64)])]
ACTIONS = [BOX, spaces.Discrete(3, start=-1), spaces.MultiDiscrete([2, 3], start=[4, 0])]
ACTIONS += [spaces.Dict(a=BOX, b=spaces.Discrete(2)), spaces.Tuple([spaces.MultiBinary(13)])]


@settings(max_examples=25, derandomize=True, deadline=None, database=None)
@given(st.sampled_from(SEEN), st.sampled_from(ACTIONS), st.integers(0, 99))
def test_what_is_recorded_is_read_back_as_it_happened(seen, actions, seed):
    history = {}
    table = valuerl.record("random", Echo(seen, actions, history), episodes=4, seed=seed)
    known = spaces_of(Echo(seen, actions, {}))
    found = read_log(pd.read_csv(io.StringIO(table.to_csv(index=False))), Settings(), known)
    assert (found.transitions, len(found.starts)) == (len(history), 4)
    for row in np.flatnonzero(~found.steps.first):
        observation, action = history[float(found.steps.reward[row])]
        for leaf, stored in zip(known.leaves, found.steps.observation, strict=True):
            assert (stored[row - 1] == leaf.pick(observation)).all()
        (again,) = known.actions.unbatch(known.actions.to_env(found.action[row : row + 1]))
        assert spaces.flatten(actions, again) == pytest.approx(
            spaces.flatten(actions, action), abs=1e-6
        )


def test_masks_are_recorded_and_needed():
    table = valuerl.record("random", "Taxi-v4", episodes=1, max_steps=9)
    known = spaces_of(gym.make("Taxi-v4"))
    found, taxi = read_log(table, Settings(), known), gym.make("Taxi-v4").unwrapped
    assert (found.steps.mask == [*map(taxi.action_mask, found.steps.observation[0])]).all()
    with pytest.raises(UsageError, match=r"action_mask\.0 to action_mask\.5"):
        read_log(table.drop(columns="action_mask.3"), Settings(), known)


def test_a_masks_columns_go_by_their_numbers_or_their_words():
    text = "x,action,reward,action_mask.{},action_mask.{}\n1,{},0,0,1\n2,{},0,1,0\n3,,,0,0"
    for names in ((1, 0, 0, 1), ("Sell", "buy", "buy", "sell"), (1, 0, 0, 0)):
        assert read(text.format(*names)).steps.mask.tolist() == [[1, 0], [0, 1], [1, 1]]
    with pytest.raises(UsageError, match=r"row 3.*no legal action"):
        read(text.format(0, 1, 0, 1).replace("0,1,0\n", "0,0,0\n"))


def test_pieces_keep_every_transition_once():
    whole = read(CLEAN)
    cut = whole.spans(*whole.pieces(2))
    assert cut.lengths.tolist() == [2, 1, 1] and transitions(cut) == transitions(whole)
