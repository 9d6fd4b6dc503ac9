import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from test_studies import SMALL, on_loopback  # noqa: F401

RULE = """
import os, pathlib, valuerl

class Looking(valuerl.Rule):
    def value(self, q):
        pathlib.Path({seen!r}).write_text(os.environ.get("CUDA_VISIBLE_DEVICES", "all"))
        return q.target.max()
"""
# The node's GPU is only claimed, so the driver is told its memory.
AS_A_GROUP = """
import valuerl
from valuerl.studies import cluster, sharing

probe, start, sizes = cluster.smallest_gpu_node, cluster._start, []
cluster.smallest_gpu_node = lambda ray: sharing.Machine(probe(ray).memory, {{"0": 10**10}})
cluster._start = lambda *given: sizes.append(len(given[2])) or start(*given)
study = valuerl.study({content}, ray="{address}", out="group")
assert sizes == [2] and not study.failed
"""


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@pytest.fixture
def client_address(on_loopback):  # noqa: F811
    """Of one node that claims to have a GPU."""
    pytest.importorskip("ray")
    pytest.importorskip("grpc")  # From Ray's client extra.
    port = free_port()
    words = (
        f"start --block --head --disable-usage-stats --port={free_port()} "
        f"--node-ip-address=127.0.0.2 --ray-client-server-port={port} --num-cpus=1 --num-gpus=1 "
        "--include-dashboard=false --object-store-memory=100000000"
    )
    start = [sys.executable, "-m", "ray.scripts.scripts", *words.split()]
    # Or gRPC's fork handlers now and then kill the server that Ray starts for each client.
    variables = on_loopback | {"GRPC_ENABLE_FORK_SUPPORT": "0"}
    options = {"cwd": on_loopback["HOME"], "env": variables, "start_new_session": True}
    with subprocess.Popen(start, stdout=subprocess.PIPE, text=True, **options) as node:
        try:
            assert any("Ray runtime started" in line for line in node.stdout)
            yield f"ray://127.0.0.2:{port}"
        finally:
            for process in psutil.Process(node.pid).children(recursive=True):
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            node.kill()


def test_a_study_runs_through_a_ray_address_in_groups_and_its_cpu_runs_see_no_gpu(
    client_address,
    on_loopback,  # noqa: F811
):
    Path("looking.py").write_text(RULE.format(seen=str(Path("seen").absolute())))
    content = SMALL | {"algo": "looking:Looking"}
    code = f"import valuerl; assert not valuerl.study({content}, ray='{client_address}').failed"
    subprocess.run([sys.executable, "-c", code], env=on_loopback, check=True, timeout=180)
    assert Path("seen").read_text() == ""

    content = SMALL | {"envs": ["probes:Beacon-v0"], "seeds": 2, "steps": 200, "eval_every": 0}
    code = AS_A_GROUP.format(content=content, address=client_address)
    subprocess.run([sys.executable, "-c", code], env=on_loopback, check=True, timeout=180)
    assert len([*Path("group").glob("runs/*/result.json")]) == 2
