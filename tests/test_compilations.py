import os
import subprocess
import sys
from pathlib import Path

from valuerl import compilations
from valuerl.compilations import SHELVES, Store

HOST = """
import jax, probes

def hosts_own(x):
    return x + 1

def report(event, **_):
    print(event.rpartition("/")[2])

jax.monitoring.register_event_listener(report)
probes.train("CartPole-v1", algo="dqn", callback=lambda *_: jax.jit(hosts_own)(1.0) is None)
jax.jit(hosts_own)(2)
jax.config.update("jax_compilation_cache_dir", "hosts")
jax.jit(hosts_own)(True)
"""


def entries(folder):
    return [file for file in Path(folder).rglob("*") if file.is_file()]


def test_only_our_programs_are_kept_and_damaged_ones_are_replaced(tmp_path):
    def run():
        """The number of programs that had to be compiled."""
        variables = os.environ | {"HOME": str(tmp_path / "home"), "XDG_CACHE_HOME": ""}
        done = subprocess.run([sys.executable, "-c", HOST], env=variables, capture_output=True)
        assert (done.returncode, done.stderr) == (0, b"")
        return done.stdout.split().count(b"cache_misses")

    run()
    ours = entries("home")
    assert any("store_and_learn" in file.name for file in ours)
    assert not any("hosts_own" in file.name for file in ours)
    assert [file.name.partition("-")[0] for file in entries("hosts")] == ["jit_hosts_own"]
    small, *_, large = sorted(ours, key=lambda file: file.stat().st_size)
    small.write_bytes(b"")
    large.write_bytes(large.read_bytes()[:-100])
    assert run() == 2
    assert all(Store(file.parents[1]).get(file.name) for file in (small, large))


def test_a_write_looks_at_few_of_20_000_entries(tmp_path, monkeypatch):
    store = Store(tmp_path)
    for shelf in range(SHELVES):
        (tmp_path / str(shelf)).mkdir()
    for number in range(20_000):
        store._file(f"jit_f-{number}").touch()
    seen, stat = [], os.stat
    monkeypatch.setattr(os, "stat", lambda path, **more: seen.append(path) or stat(path, **more))
    store.put("new", b"program")
    assert store.get("new") == b"program" and 0 < len(seen) < 400


def test_the_least_recently_used_entries_make_room(tmp_path, monkeypatch):
    monkeypatch.setattr(compilations, "SHELVES", 1)
    monkeypatch.setattr(compilations, "CACHE_BYTES", 350)
    store = Store(tmp_path)
    for age, key in enumerate("abc"):
        store.put(key, bytes(100))
        os.utime(store._file(key), (age, age))
    store.get("a")
    store.put("d", bytes(100))
    assert [key for key in "abcd" if store.get(key)] == ["a", "c", "d"]


def test_a_cache_that_cannot_be_written_is_a_miss(tmp_path):
    (tmp_path / "file").touch()
    store = Store(tmp_path / "file")
    store.put("key", b"program")
    assert store.get("key") is None
