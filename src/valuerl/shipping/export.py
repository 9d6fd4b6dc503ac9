"""Exporting a policy to ONNX."""

from dataclasses import replace
from pathlib import Path

from valuerl.errors import RunError, blaming
from valuerl.imports import import_extra
from valuerl.policy import Policy, in_spaces, opened
from valuerl.runtime import on_cpu
from valuerl.shipping.agreement import disagreement
from valuerl.shipping.destination import destination
from valuerl.shipping.graph import convert
from valuerl.shipping.terms import in_terms
from valuerl.storage.files import replacing
from valuerl.storage.folder import PathLike


def export(policy: Policy | PathLike, out: PathLike) -> Path:
    """Write the greedy policy as an ONNX model, if it acts the same under ONNX Runtime."""
    path = destination(out, [".onnx"])
    runtime = import_extra("onnxruntime", "onnx")
    policy = opened(policy)
    terms = policy.spaces.terms
    policy = in_spaces(policy, replace(policy.spaces, terms=None))
    with on_cpu():  # A GPU's convolutions round more coarsely than the check allows.
        with blaming("This policy's network can't be converted to ONNX"):
            content = (model := convert(policy)).SerializeToString()
            session = runtime.InferenceSession(content, providers=["CPUExecutionProvider"])
        reason = disagreement(policy, session)
    if reason:
        raise RunError(f"The ONNX model and the policy differ: {reason}. Nothing was written.")
    with replacing(path) as partial:
        partial.write_bytes(in_terms(model, terms).SerializeToString() if terms else content)
    return path
