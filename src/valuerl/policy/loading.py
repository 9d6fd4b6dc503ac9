"""A policy from its file."""

from pathlib import Path
from typing import Any

import numpy as np

from valuerl.agents.algorithm import Algorithm
from valuerl.agents.catalog import find_algorithm
from valuerl.errors import UsageError
from valuerl.imports import find_code, find_stored_code, short_name
from valuerl.networks.convolution import has_large_images
from valuerl.networks.pytree import by_name, from_named, misfit
from valuerl.policy.acting import Conditions, Policy, adapter, needs_users_code
from valuerl.runtime import start_jax
from valuerl.storage.files import read_arrays, reading
from valuerl.storage.folder import PathLike, RunFolder, run_or_file


def load(path: PathLike, *, network: Any = None, algo: Any = None) -> Policy:
    """The policy of a run's folder, or of a policy file. Loading runs no code from either.

    So give `network` again if it had one, and `algo` if that has a class of model of its own.
    """
    return _load(path, network, algo, may_import=False)


def opened(policy: Policy | PathLike, network: Any = None, algo: Any = None) -> Policy:
    """For the commands, which import the code that a file names if it is plainly the user's."""
    return policy if isinstance(policy, Policy) else _load(policy, network, algo, may_import=True)


def stored_conditions(file: Path) -> Conditions:
    with reading(file):
        return adapter(Conditions).validate_python(read_arrays(file)[1]["conditions"])


def _load(path: PathLike, network: Any, algo: Any, may_import: bool) -> Policy:
    file = Path(path).expanduser()
    if not file.is_file():
        folder = RunFolder.open(file)
        folder.record()
        file = folder.policy_file
        if not file.exists() and not folder.result_file.exists():
            raise UsageError(f"{path} has no policy yet. Continue the run with resume.")
    arrays, facts = read_arrays(file)

    def needed(reference: str, option: str, given: Any) -> Any:
        if given is None and not may_import:
            raise UsageError(
                f"This policy needs its {option}, {reference}, and loading imports nothing that a "
                f"file names. Give it again: load(..., {option}={short_name(reference)})"
            )
        return given or find_stored_code(reference, run_or_file(file), option, Algorithm)

    with reading(file):
        family, encoder = (facts["architecture"].get(name) for name in ("family", "network"))
        is_own = ":" in family
    if network and not encoder:
        raise UsageError(f"{path} was trained without a network of your own.")
    model_class = find_algorithm(needed(family, "algo", algo) if is_own else family).learns
    network = encoder and find_code(needed(encoder, "network", network), "network")
    with reading(file):
        conditions = adapter(Conditions).validate_python(facts["conditions"])
        kind = model_class.architecture_class()
        architecture = adapter(kind).validate_python(facts["architecture"])
    if needs_users_code(architecture):
        start_jax(wide=has_large_images(architecture.spaces))
    blank = model_class.create(architecture, np.random.default_rng(0), network)
    if difference := misfit(arrays, by_name(blank)):
        raise UsageError(f"{file} doesn't fit this network or algorithm: {difference}.")
    return Policy(from_named(blank, arrays), conditions, file)
