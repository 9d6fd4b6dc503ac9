"""All that decides a run's result, apart from its seed. Only an equal run is ever reused."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path
from typing import Any

import gymnasium as gym

from valuerl.settings.environment import wrappings
from valuerl.settings.schema import Resolved
from valuerl.storage.folder import RunFolder
from valuerl.studies.sources import learning_code, source_digest, sources_of
from valuerl.studies.values import Describer

# These change where a run computes and keeps its bytes, and not what it learns.
NOT_IN_IDENTITY = {
    "algo",
    "preset",
    "checkpoint_seconds",
    "keep_replay",
    "tensorboard",
    "device",
    "env_workers",
    "data",  # These two count by their content, wherever they lie.
    "init",
}
ENVIRONMENT = "the environment"


@dataclass(frozen=True)
class Identity:
    parts: dict[str, str]  # A digest of each, under the name by which a message calls it.
    modules: dict[str, str]  # The user's own, each with its file's digest.


def identify(env: str, s: Resolved, given: Mapping[str, Any], log: str | None = None) -> Identity:
    """The user's code counts as it was given: the settings keep only its names."""
    module, _, name = env.rpartition(":")
    describe, spec = Describer(), gym.registry.get(name)
    layers = [tuple(wrapping) for wrapping in wrappings(given.get("wrappers") or ())]
    environment = describe((env, spec and vars(spec), s.env_kwargs, layers))
    code = describe((s.builds_on, s.model_extra, given.get("network"), given.get("optimizer")))
    code += describe((given.get("policy"), given.get("baseline")))
    sources = sources_of([module, *describe.modules, s.simulator])
    modules = {name: source_digest(file) for name, file in sources.files.items()}
    parts = {
        "the settings": [code, {k: x for k, x in s.in_use().items() if k not in NOT_IN_IDENTITY}],
        ENVIRONMENT: environment,
        **({"the log": log} if log else {}),
        **({"the first weights": _weights_digest(Path(s.init))} if s.init else {}),
        "your code": modules,
        "valuerl's code": learning_code(),
        "the installed packages": sources.versions,
    }
    digests = {name: digest(part) for name, part in parts.items()}
    return Identity(digests, modules)


def _weights_digest(path: Path) -> str:
    return sha256(
        (path if path.is_file() else RunFolder(path).policy_file).read_bytes()
    ).hexdigest()


def digest(*parts: Any) -> str:
    return sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:12]
