"""How many of a diffusion model's drawings a classifier is sure of. Both are the examples' own, at their defaults."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import minidl as md

EXAMPLES = Path(__file__).parent.parent / "examples"
SURE = 0.9


def trained_classifier() -> md.Sequential:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "classifier.safetensors")
        subprocess.run([sys.executable, EXAMPLES / "mnist_cnn.py", "--save", path], check=True)
        return md.load(path)


def report(name: str, probabilities: np.ndarray) -> None:
    counts = np.bincount(probabilities.argmax(axis=1), minlength=10)
    print(f"{name}: over {SURE:.0%} sure of {(probabilities.max(axis=1) > SURE).mean():.1%}. By digit: {counts}")


if __name__ == "__main__":
    sys.path.insert(0, str(EXAMPLES))
    import mnist_diffusion as diffusion

    (images, _), (test_images, _) = md.data.load_mnist()
    classifier, started = trained_classifier(), time.perf_counter()
    model = diffusion.train(images, diffusion.WIDTH, diffusion.EPOCHS, seed=1)
    print(f"Trained in {time.perf_counter() - started:.0f} s")
    report("Drawings", classifier.predict(diffusion.draw(model, 2000, diffusion.STEPS, np.random.default_rng(1))))
    report("Real test digits", classifier.predict(test_images))
