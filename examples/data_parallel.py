"""One model trained by several processes: each takes a share of every batch, and they add their gradients up.

    pip install mpi4py mpich
    mpiexec -n 2 python -m mpi4py examples/data_parallel.py

With a cluster's own MPI, install mpi4py alone. `-m mpi4py` stops all the ranks if one raises an error, and
OMP_NUM_THREADS is the number of cores for each.

Every rank holds the same weights and makes the same update, so the result is one process's, to rounding.
"""

import argparse
from pathlib import Path

import numpy as np
from mpi4py import MPI

from minidl import GELU, Adam, CrossEntropy, Dense, Flatten, Sequential, Softmax
from minidl.data import load_mnist_sample

WORLD = MPI.COMM_WORLD


def shared_step(model: Sequential, x: np.ndarray, y: np.ndarray, batch: np.ndarray) -> None:
    """One update on the rows numbered in `batch`, of which this rank reads only its own."""
    mine = np.array_split(batch, WORLD.size)[WORLD.rank]
    if len(mine):  # a last batch may have fewer rows than there are ranks
        ctx = model.context(training=True)
        _, grad = model.loss(model.forward(x[mine], ctx), y[mine])
        model.backward(grad, ctx)
    for parameter in model.parameters():
        parameter.grad *= len(mine) / len(batch)  # the loss is a mean, and the shards may be uneven
        WORLD.Allreduce(MPI.IN_PLACE, parameter.grad, op=MPI.SUM)
    model.optimizer.step(model.parameters())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--batch-size", type=int, default=128, help="over all the ranks together")
    parser.add_argument("--save", type=Path, metavar="FILE")
    options = parser.parse_args()

    (x, y), (x_test, y_test) = load_mnist_sample()
    layers = [Flatten(), Dense(128), GELU(), Dense(10), Softmax()]
    model = Sequential(layers, input_shape=x.shape[1:], loss=CrossEntropy(), optimizer=Adam(0.003), seed=0)
    model.set_weights(WORLD.bcast(model.get_weights()))

    rng = np.random.default_rng(0)  # one seed, so that all the ranks shuffle alike
    for epoch in range(1, options.epochs + 1):
        order = rng.permutation(len(x))
        for start in range(0, len(x), options.batch_size):
            shared_step(model, x, y, order[start : start + options.batch_size])
        if WORLD.rank == 0:
            scores = model.evaluate(x_test, y_test)
            print(f"epoch {epoch}: test loss {scores['loss']:.4f}, accuracy {scores['accuracy']:.2%}", flush=True)
    if WORLD.rank == 0 and options.save:
        model.save(options.save)


if __name__ == "__main__":
    main()
