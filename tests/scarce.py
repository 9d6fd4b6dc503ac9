"""Skips the tests that need a package which can't be had everywhere, and keeps count of them."""

import sys

import pytest

# gymnax forbids the newest Gymnasium, and the others lack wheels for some Pythons or processors.
SCARCE = {"Box2D", "ale_py", "envpool", "gymnax", "jax2onnx", "onnx", "onnxruntime", "ray"}
SCARCE |= {"flax", "minari"}
SKIPPED = "valuerl/skipped"


class SkipOnImport:
    """Python asks it last, so only about packages that are not installed."""

    def find_spec(self, name, path=None, target=None):
        if name in SCARCE:
            pytest.skip(f"{name} is not installed", allow_module_level=True)


def pytest_addoption(parser):
    parser.addoption(
        "--last-skipped",
        action="store_true",
        help="Run only the tests that the last run skipped, and fail if one is skipped again.",
    )


def pytest_configure(config):
    sys.meta_path.append(finder := SkipOnImport())
    config.add_cleanup(lambda: sys.meta_path.remove(finder))


def pytest_collection_modifyitems(config, items):
    if config.option.last_skipped:
        skipped = set(config.cache.get(SKIPPED, []))  # Tests, and whole files.
        items[:] = [item for item in items if skipped & {node.nodeid for node in item.listchain()}]


def pytest_sessionfinish(session):
    config = session.config
    if hasattr(config, "workerinput"):  # One of xdist's workers, which sees only its own share.
        return
    if not hasattr(config, "cache"):  # pytest's cache is turned off.
        return
    skipped = config.pluginmanager.get_plugin("terminalreporter").stats.get("skipped", [])
    if not config.option.last_skipped:
        config.cache.set(SKIPPED, [report.nodeid for report in skipped])
    elif skipped:
        session.exitstatus = pytest.ExitCode.TESTS_FAILED
