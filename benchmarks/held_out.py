"""Workloads that minidl is not tuned on. They show whether its speed carries over to other networks."""

from workloads import FLAT, FLATTEN, POOL, RELU, SIGMOID, SOFTMAX, TANH, Workload, conv, dense

HELD_OUT = {
    "wide": Workload((*dense(1024, 1024, 20), SOFTMAX), "random", (300,), rows=8_192, batch=256, goal=1.0),
    "deep": Workload(
        dense(*[24] * 8, 3, between=TANH), "random", (16,), rows=32_000, batch=64, goal=0.3,
        loss="MeanSquaredError", optimizer="SGD", lr=0.02, momentum=0.9,
    ),
    "odd": Workload((*dense(101, 53, 7), SOFTMAX), "random", (37,), rows=20_011, batch=50, goal=0.7),
    "autoencoder": Workload(
        (*dense(128, 32, 128, 784), SIGMOID), "mnist-to-itself", FLAT, rows=20_480, batch=256, goal=0.05,
        loss="MeanSquaredError",
    ),
    "colour": Workload(
        (conv(16, 3, padding="same"), RELU, conv(24, 3, stride=2), RELU, POOL, FLATTEN, *dense(10), SOFTMAX),
        "tinted-fashion", (32, 32, 3), rows=3_200, batch=64, goal=1.0,
    ),
    "fashion": Workload(
        (*dense(300, 100, 10), SOFTMAX), "fashion", FLAT, rows=30_000, batch=64, goal=0.55,
        optimizer="SGD", lr=0.02, momentum=0.9,
    ),
}  # fmt: skip
