import os
import sys
from pathlib import Path

import pytest
from jaxtyping import install_import_hook

ROOT = Path(__file__).parents[1]
# Inherited by the processes that tests start.
os.environ["JAX_NUMPY_RANK_PROMOTION"] = "raise"
os.environ["PYTHONPATH"] = str(ROOT / "tests")
os.environ["SDL_VIDEODRIVER"] = "dummy"
os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
# Tests spend most of their time compiling tiny programs, so optimising those doesn't pay.
os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=0"

if sys.version_info < (3, 15):  # The hook that checks shapes can't import anything there.
    checked = ["valuerl.equations", "valuerl.behaviors", "valuerl.networks"]
    install_import_hook(checked, "beartype.beartype")

pytest_plugins = ["scarce", "pytester"]


@pytest.fixture(scope="session", autouse=True)
def _one_thread():
    from valuerl.runtime import start_jax

    start_jax()


@pytest.fixture(autouse=True)
def _in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))


@pytest.fixture
def cli(capfd):
    """Run the command in this process. Returns its status, standard output and standard error."""
    from valuerl.cli.main import main

    def run(*words):
        capfd.readouterr()
        status = main([str(word) for word in words])
        return status, *capfd.readouterr()

    return run
