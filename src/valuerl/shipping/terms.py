"""Making an ONNX model answer as its table does, in words or in the table's own numbers."""

import json
from typing import Any

import numpy as np

from valuerl.imports import import_extra
from valuerl.spaces.terms import Terms


def in_terms(model: Any, terms: Terms) -> Any:
    """Changes the model. Its metadata gains the names of the observation's columns."""
    onnx, graph = import_extra("onnx", "onnx"), model.graph
    model.metadata_props.add(key="columns", value=json.dumps(terms.columns))
    for part, choices in terms.choices:
        name = f"action.{part}" if part else "action"
        table, index = f"choices of {name}", f"index of {name}"
        for node in graph.node:
            for names in (node.input, node.output):
                names[:] = [index if x == name else x for x in names]
        values = np.array(choices, object if isinstance(choices[0], str) else None)
        graph.initializer.append(onnx.numpy_helper.from_array(values, table))
        graph.node.append(onnx.helper.make_node("Gather", [table, index], [name]))
        for described in (*graph.output, *graph.value_info):
            if described.name == name:
                described.type.tensor_type.elem_type = graph.initializer[-1].data_type
    onnx.checker.check_model(model, full_check=True)
    return model
