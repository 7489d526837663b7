"""Batch inference on Ray Data: python examples/ray_batch_inference.py MODEL INPUTS.npz OUTPUTS.npz

INPUTS.npz holds an array for each input of the model, with a row for each sample. Start Ray first, or set
RAY_ADDRESS. Every node must see MODEL at the same path, since a session is pickled by reference to its model.
"""

import sys

import numpy as np

import ferrule


class Predictor:
    """Ray makes one in each worker. Unpickling the session there loads the model."""

    def __init__(self, session: ferrule.InferenceSession) -> None:
        self.session = session

    def __call__(self, batch: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        feed = {found.name: batch[found.name] for found in self.session.get_inputs()}
        names = [found.name for found in self.session.get_outputs()]
        return {"row": batch["row"], **dict(zip(names, self.session.run(names, feed), strict=True))}


def main(model: str, inputs: str, outputs: str) -> None:
    import ray

    ray.init(address="auto")
    session = ferrule.InferenceSession(model, ferrule.SessionOptions(intra_op_num_threads=1))
    arrays = dict(np.load(inputs))
    count = len(next(iter(arrays.values())))
    samples = ray.data.from_items([{"row": i, **{name: x[i] for name, x in arrays.items()}} for i in range(count)])
    predicted = samples.map_batches(Predictor, fn_constructor_args=[session], batch_size=64, num_cpus=1)
    rows = sorted(predicted.take_all(), key=lambda row: row["row"])
    np.savez(outputs, **{found.name: np.stack([row[found.name] for row in rows]) for found in session.get_outputs()})


if __name__ == "__main__":
    main(*sys.argv[1:])
