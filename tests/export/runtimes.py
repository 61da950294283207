"""Runs exported files on their stock runtimes. This imports neither weightbook nor Keras."""

import numpy as np
from ai_edge_litert.interpreter import Interpreter


def run_litert(path, x):
    """The outputs in the order of their names, from one example at a time."""
    serve = Interpreter(model_path=str(path)).get_signature_runner()
    details = serve.get_input_details()
    inputs = x if isinstance(x, dict) else dict.fromkeys(details, x)
    results = [
        serve(**{name: inputs[name][i : i + 1].astype(d["dtype"]) for name, d in details.items()})
        for i in range(len(next(iter(inputs.values()))))
    ]
    return [np.concatenate([result[name] for result in results]) for name in sorted(results[0])]
