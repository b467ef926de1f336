"""A GPT, or an LSTM, learns a text one character at a time, and writes more of it.

It trains on the first nine tenths and is scored on the last. The GPT's defaults are nanoGPT's recipe for a CPU.
"""

import math
from pathlib import Path

import numpy as np
from common import positive, rate
from writing import continuation, parser_for_writing, show

from minidl import (
    GELU,
    LSTM,
    AdamW,
    CrossEntropy,
    Dense,
    Embedding,
    LayerNorm,
    PositionEmbedding,
    Residual,
    Schedule,
    SelfAttention,
    Sequential,
    Softmax,
)
from minidl.data import DownloadError, load_shakespeare

WINDOW, BATCH_SIZE, STEPS_PER_REPORT = 64, 12, 200
MANUAL = Path(__file__).resolve().parents[1] / "docs"


# --8<-- [start:models]
def gpt(characters: int, seed: int) -> Sequential:
    def dense(units: int) -> Dense:
        return Dense(units, weight_init="small_normal")

    def block() -> list[Residual]:
        return [
            Residual([LayerNorm(), SelfAttention(4, causal=True, weight_init="small_normal")]),
            Residual([LayerNorm(), dense(512), GELU(), dense(128)]),
        ]

    embeddings = [Embedding(characters, 128), PositionEmbedding(WINDOW)]
    return Sequential(
        [*embeddings, *block(), *block(), *block(), *block(), LayerNorm(), dense(characters), Softmax()], seed=seed
    )


def lstm(characters: int, seed: int) -> Sequential:
    return Sequential(
        [Embedding(characters, 64), LSTM(256, return_sequences=True), Dense(characters), Softmax()], seed=seed
    )


# --8<-- [end:models]


class WarmCosine(Schedule):
    """Rises to `lr` over the first twentieth of the steps, then falls along a cosine to a tenth of it."""

    def rate(self, step: float, length: int) -> float:
        warmup = length // 20
        if step < warmup:
            return self.lr * (step + 1) / warmup
        return self.lr * (0.55 + 0.45 * math.cos(math.pi * min(1, (step - warmup) / (length - warmup))))


def windows(tokens: np.ndarray, starts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A window from each start, and as its labels the same window one character later."""
    places = starts[:, None] + np.arange(WINDOW)
    return tokens[places], tokens[places + 1]


def train(model: Sequential, tokens: np.ndarray, steps: int, lr: float, seed: int) -> None:
    model.loss = CrossEntropy()
    model.optimizer = AdamW(WarmCosine(lr, steps=steps), betas=(0.9, 0.99), weight_decay=0.1, clip_norm=1)
    rng = np.random.default_rng(seed)
    while left := steps - model.optimizer.steps:
        starts = rng.integers(len(tokens) - WINDOW, size=BATCH_SIZE * min(left, STEPS_PER_REPORT))
        history = model.fit(*windows(tokens, starts), batch_size=BATCH_SIZE, verbose=False)
        print(f"step {model.optimizer.steps:,} of {steps:,}: training loss {history['loss'][-1]:.3f}", flush=True)


def read_text(file: Path | None) -> tuple[str, str]:
    """The text to learn, and its name."""
    if file:
        try:
            return file.read_text(encoding="utf-8-sig"), str(file)
        except UnicodeDecodeError as error:
            raise ValueError(f"{file} must be UTF-8, but byte {error.start:,} is not. Save it as UTF-8.") from None
    try:
        return load_shakespeare(), "Tiny Shakespeare"
    except DownloadError as error:
        print(f"{error}\n\nLearning minidl's manual instead. The results below are the manual's.\n")
        return "\n".join(page.read_text(encoding="utf-8") for page in sorted(MANUAL.glob("*.md"))), "minidl's manual"


def split(tokens: np.ndarray, name: str) -> list[np.ndarray]:
    """The first nine tenths, and the last."""
    if len(tokens) <= 10 * WINDOW:
        raise ValueError(
            f"Scoring on a tenth takes over {10 * WINDOW} characters, but {name} has {len(tokens)}. "
            "Give --text a longer file: 100,000 characters or more learn well."
        )
    if not tokens.any():
        raise ValueError(f"There is nothing to predict in {name}, which repeats one character. Give --text another.")
    return np.split(tokens, [len(tokens) * 9 // 10])


if __name__ == "__main__":
    parser = parser_for_writing(__doc__, length=500)
    parser.add_argument("--text", type=Path, metavar="FILE", help="in UTF-8; by default Tiny Shakespeare, downloaded")
    parser.add_argument("--lstm", action="store_true", help="train an LSTM in place of the GPT")
    parser.add_argument("--steps", type=positive, default=2000)
    parser.add_argument("--lr", type=rate, help="the peak learning rate")
    parser.add_argument("--validate", action="store_true", help="score on the last tenth of the training text")
    parser.add_argument("--prompt", help="by default the text's first line")
    flags = parser.parse_args()

    try:
        text, name = read_text(flags.text)
        alphabet = sorted(set(text))
        index = {character: position for position, character in enumerate(alphabet)}
        training, held_out = split(np.fromiter(map(index.get, text), np.int32), name)
        if flags.validate:
            name = f"the training part of {name}"
            training, held_out = split(training, name)
    except (ValueError, OSError) as error:
        raise SystemExit(f"error: {error}") from None
    prompt = flags.prompt or text[:WINDOW].splitlines(keepends=True)[0]
    if unknown := sorted(set(prompt) - set(alphabet)):
        raise SystemExit(f"error: --prompt can use only the text's characters. Leave out {''.join(unknown)!r}.")

    network, lr = (lstm, 1e-2) if flags.lstm else (gpt, 1e-3)
    model = network(len(alphabet), flags.seed)
    train(model, training, flags.steps, flags.lr or lr, flags.seed)
    loss = model.evaluate(*windows(held_out, np.arange(0, len(held_out) - WINDOW, WINDOW)))["loss"]
    print(f"Loss on the last tenth of {name}: {loss:.3f}\n")
    tokens = continuation(model, [index[character] for character in prompt], WINDOW, flags)
    show(prompt, (alphabet[token] for token in tokens))
