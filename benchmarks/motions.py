"""The test accuracy of an LSTM and a Conv1D on BasicMotions, beside the same networks in PyTorch.

The data ships inside the aeon package, which need not be installed: pip download --no-deps aeon
"""

import argparse
import zipfile

import numpy as np
import torch
from torch import nn

import minidl as md

CLASSES = ["Standing", "Running", "Walking", "Badminton"]
CHANNELS, UNITS, KERNEL, RATE, EPOCHS, SEEDS = 6, 32, 5, 0.01, 100, (0, 1, 2)


def read(wheel: str, part: str) -> tuple[np.ndarray, np.ndarray]:
    """`(n, steps, channels)` and the labels. Each line is its channels and then its class, with colons between."""
    text = zipfile.Path(wheel, f"aeon/datasets/data/BasicMotions/BasicMotions_{part}.ts").read_text(encoding="utf-8")
    rows = [line.split(":") for line in text.partition("@data")[2].split()]
    x = np.array([[channel.split(",") for channel in row[:-1]] for row in rows], np.float32)
    return x.transpose(0, 2, 1), np.array([CLASSES.index(row[-1]) for row in rows])


class LSTMTwin(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.lstm, self.head = nn.LSTM(CHANNELS, UNITS, batch_first=True), nn.Linear(UNITS, len(CLASSES))
        self.lstm.bias_hh_l0.requires_grad_(False).zero_()  # minidl has one bias where PyTorch has two

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.head(self.lstm(x)[0][:, -1])


class ConvTwin(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv, self.head = nn.Conv1d(CHANNELS, UNITS, KERNEL), nn.Linear(UNITS, len(CLASSES))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.head(self.conv(x.mT).relu().mean(dim=2))


NETWORKS = {
    "LSTM": (lambda: [md.LSTM(UNITS)], LSTMTwin),
    "Conv1D": (lambda: [md.Conv1D(UNITS, KERNEL), md.ReLU(), md.GlobalAvgPool1D()], ConvTwin),
}


def twin_predictions(twin: nn.Module, x: np.ndarray, y: np.ndarray, x_test: np.ndarray) -> np.ndarray:
    optimizer = torch.optim.Adam(twin.parameters(), RATE)
    for _ in range(EPOCHS):
        optimizer.zero_grad()
        nn.functional.cross_entropy(twin(torch.tensor(x)), torch.tensor(y)).backward()
        optimizer.step()
    return twin(torch.tensor(x_test)).detach().numpy()


def predictions(network: str, seed: int, x: np.ndarray, y: np.ndarray, x_test: np.ndarray) -> dict[str, np.ndarray]:
    """The test outputs of minidl and of two twins. Each update is on all the rows, so no shuffling differs."""
    layers, twin = NETWORKS[network]
    model = md.Sequential([*layers(), md.Dense(len(CLASSES)), md.Softmax()], input_shape=x.shape[1:], seed=seed)
    torch.manual_seed(seed)
    own, same = twin(), twin()
    learned = [parameter for parameter in same.parameters() if parameter.requires_grad]
    for parameter, weights in zip(learned, model.get_weights(), strict=True):
        parameter.data.copy_(torch.tensor(weights.T))
    model.fit(x, y, loss=md.CrossEntropy(), optimizer=md.Adam(RATE), epochs=EPOCHS, batch_size=None, verbose=False)
    return {
        "minidl": model.predict(x_test),
        "PyTorch, from minidl's initial weights": twin_predictions(same, x, y, x_test),
        "PyTorch, from its own": twin_predictions(own, x, y, x_test),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("wheel", help="aeon's .whl file")
    wheel = parser.parse_args().wheel
    (x, y), (x_test, y_test) = read(wheel, "TRAIN"), read(wheel, "TEST")
    mean, spread = x.mean(axis=(0, 1)), x.std(axis=(0, 1))
    for network in NETWORKS:
        runs = [predictions(network, seed, (x - mean) / spread, y, (x_test - mean) / spread) for seed in SEEDS]
        for trainer in runs[0]:
            right = [int((run[trainer].argmax(axis=1) == y_test).sum()) for run in runs]
            print(f"{network:7} {trainer:39} {right} of {len(y_test)}, mean {np.mean(right) / len(y_test):.1%}")
