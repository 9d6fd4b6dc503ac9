"""A user's file is written whole or not at all, and never over what isn't ours."""

import errno
import shlex
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import imageio_ffmpeg
import psutil
import pytest
from synthetic_runs import Study, write_run
from test_watch import Counter, frames_of, policy_for

from valuerl import RunError, UsageError
from valuerl.reports.build import report
from valuerl.reports.files import LEDGER, write_report
from valuerl.shipping.watch import watch
from valuerl.storage.files import replacing_folder


def contents(folder="paper", pattern="*"):
    paths = (path for path in Path(folder).rglob(pattern) if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


def put(*names):
    for name in names:
        Path("paper", name).parent.mkdir(parents=True, exist_ok=True)
        Path("paper", name).write_text("mine")


def test_a_report_refuses_a_clash_and_deletes_nothing_of_the_users():
    write_run(Path("run"), final=None, eval_every=0)
    spared = ["tables/comparisons.tex", "figures/improvement.pdf", "robustness.csv"]
    put(*spared, "summary.csv")
    before = contents()
    with pytest.raises(UsageError, match=r"in paper: summary\.csv\. "):
        report("run", "paper")
    assert contents() == before
    Path("paper/summary.csv").unlink()
    for _ in range(2):
        assert report("run", "paper").page.exists()
    assert [contents()[name] for name in spared] == [b"mine"] * 3


def test_an_edited_file_is_the_users():
    write_report(Path("paper"), {"a": b"1", "tables/b": b"1", "stale": b"1"})
    put("tables/b")
    before = contents()
    with pytest.raises(UsageError, match="tables/b"):
        write_report(Path("paper"), {"a": b"2", "tables/b": b"2", "stale": None})
    assert contents() == before
    write_report(Path("paper"), {"a": b"2", "tables/b": None, "stale": None})
    assert contents(pattern="[!.]*") == {"a": b"2", "tables/b": b"mine"}


def test_a_link_or_a_file_in_a_folders_place_is_a_clash():
    put("tables")
    Path("paper/a").symlink_to("absent")
    with pytest.raises(UsageError, match="a and tables"):
        write_report(Path("paper"), {"a": b"1", "tables/b": b"1"})


def test_a_report_with_no_ledger_is_known_by_its_content():
    study = Study(Path("study"))
    for variant in ("<a's>", "b_2"):
        study.add_seeds(variant, [1, 2], eval_every=0)
    report(study.save(), "paper")
    Path("paper", LEDGER).unlink()
    edited = Path("paper/tables/improvement.tex")
    edited.write_text(edited.read_text(encoding="utf-8").replace("b\\_2", "Ours"), encoding="utf-8")
    put("figures/final_scores.pdf", "robustness.csv")
    write_run(Path("run"), final=None, eval_every=0)
    report("run", "paper")
    assert contents(pattern="[!.]*").keys() == {
        *("tables/improvement.tex", "figures/final_scores.pdf", "robustness.csv"),
        *("report.html", "summary.csv", "scores.csv", "curves.csv", "training.csv"),
        *("tables/timing.md", "tables/timing.tex"),
        *(f"figures/{n}.{e}" for n in ("training_return", "greedy_share") for e in ("png", "pdf")),
    }


def test_a_full_disk_leaves_the_last_report_whole(monkeypatch):
    write_report(Path("paper"), {"a": b"1", "b": b"1"})
    before, write = contents(), Path.write_bytes

    def filling(path, content):
        if path.name == "b":
            raise OSError(errno.ENOSPC, "No space left on device")
        write(path, content)

    monkeypatch.setattr(Path, "write_bytes", filling)
    with pytest.raises(RunError, match="No space left"):
        write_report(Path("paper"), {"a": b"2", "b": b"2"})
    assert contents() == before


def test_reports_written_at_once_do_not_mix():
    def write(number):
        write_report(Path("paper"), dict.fromkeys("abcdef", b"%d" % number))

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(write, range(12)))
    assert len(set(contents(pattern="[!.]*").values())) == 1


def test_an_mp4_that_the_disk_refuses_leaves_the_old_one(monkeypatch):
    cramped = Path("ffmpeg").absolute()
    real = shlex.quote(imageio_ffmpeg.get_ffmpeg_exe())
    cramped.write_text(f'#!/bin/sh\ntrap "" XFSZ\nulimit -f 1\nexec {real} "$@"\n')
    cramped.chmod(0o700)
    monkeypatch.setenv("IMAGEIO_FFMPEG_EXE", str(cramped))
    put("a.mp4")
    with pytest.raises(RunError, match=r"Can't write paper/a\.mp4: ffmpeg failed: .*too large"):
        watch(policy_for(Counter), "paper/a.mp4", env=Counter)
    assert contents() == {"a.mp4": b"mine"}


def test_two_writers_of_one_gif_each_leave_a_whole_one():
    class Overtaken(Counter):
        def step(self, action):
            if self.steps == 3:
                watch(policy_for(Counter), "a.gif", env=Counter, episodes=2)
                seen.append(len(frames_of("a.gif")))
            return super().step(action)

    seen = []
    watch(policy_for(Counter), "a.gif", env=Overtaken)
    assert (set(seen), len(frames_of("a.gif")), [*Path().iterdir()]) == ({14}, 7, [Path("a.gif")])


@pytest.mark.parametrize("name", ["a.gif", "a.mp4"])
def test_sigterm_during_watch_leaves_nothing(name):
    class Stopped(Counter):
        def step(self, action):
            if self.steps == 3 and any(Path("paper").glob(".*")):
                signal.raise_signal(signal.SIGTERM)
            return super().step(action)

    put(name)
    children = psutil.Process().children()
    with pytest.raises(KeyboardInterrupt):
        watch(policy_for(Counter), f"paper/{name}", env=Stopped)
    assert [*Path("paper").iterdir()] == [Path("paper", name)] and contents() == {name: b"mine"}
    assert psutil.Process().children() == children
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


def test_a_link_and_a_private_file_stay_so():
    put("a.gif")
    Path("paper/a.gif").chmod(0o600)
    Path("link.gif").symlink_to("paper/a.gif")
    watch(policy_for(Counter), "link.gif", env=Counter)
    assert Path("link.gif").is_symlink() and len(frames_of("paper/a.gif")) == 7
    assert Path("paper/a.gif").stat().st_mode & 0o777 == 0o600


def test_a_run_that_comes_back_keeps_what_the_user_added():
    put("run/notes.txt", "run/checkpoint/old")
    with replacing_folder(Path("paper/run")) as draft:
        (draft / "checkpoint").mkdir(parents=True)
        (draft / "checkpoint/new").write_text("new")
    assert contents() == {"run/notes.txt": b"mine", "run/checkpoint/new": b"new"}
