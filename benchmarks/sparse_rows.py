"""Time and peak memory for fit, evaluate and predict on 100,000 sparse rows of 100,000 columns. Linux only."""

import time

import numpy as np
import scipy.sparse
from process import peak_megabytes

import minidl as md

ROWS, COLUMNS, FILLED = 100_000, 100_000, 50

if __name__ == "__main__":
    rng = np.random.default_rng(0)
    y, columns = rng.integers(2, size=ROWS), rng.integers(COLUMNS, size=(ROWS, FILLED), dtype=np.int32)
    columns[:, 0] = 100 * y + rng.integers(100, size=ROWS)  # one value in each row tells its class
    starts = np.arange(ROWS + 1, dtype=np.int32) * FILLED
    x = scipy.sparse.csr_array((np.ones(columns.size), columns.ravel(), starts), (ROWS, COLUMNS))

    model = md.Sequential([md.Dense(16), md.ReLU(), md.Dense(2), md.Softmax()], seed=0)
    jobs = {
        "fit": lambda: model.fit(x, y, loss=md.CrossEntropy(), optimizer=md.Adam(), verbose=False)["loss"],
        "evaluate": lambda: model.evaluate(x, y),
        "predict": lambda: model.predict(x).shape,
    }
    print(f"before: peak {peak_megabytes():.0f} MB")
    for name, job in jobs.items():
        start, result = time.perf_counter(), job()
        print(f"{name}: {result}, {time.perf_counter() - start:.2f} s, peak {peak_megabytes():.0f} MB")
