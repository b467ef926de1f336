"""A network learns a text one character at a time, and writes more of it.

quick  an LSTM, for about ten seconds (the default)
long   the same, for about a minute
gpt    a GPT, by nanoGPT's recipe for a CPU

It trains on the first nine tenths and is scored on the last.
It is several times faster with the compiled kernels: pip install ".[fast]"
"""

import math
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from common import positive, rate
from writing import Writer, parser_for_writing, show

import minidl as md
from minidl.data import DownloadError, load_shakespeare

WINDOW, STEPS_PER_REPORT = 64, 200
MANUAL = Path(__file__).resolve().parents[1] / "docs"


# --8<-- [start:models]
def lstm(characters: int) -> list[md.Layer]:
    read = [md.Embedding(characters, 64), md.LayerNorm(), md.LSTM(128, return_sequences=True)]
    think = md.Residual([md.LayerNorm(), md.Dense(256), md.ReLU(), md.Dense(128)])
    return [*read, think, md.LayerNorm(), md.Dense(characters), md.Softmax()]


def gpt(characters: int) -> list[md.Layer]:
    dense = partial(md.Dense, weight_init="small_normal")
    layers = [md.Embedding(characters, 128), md.PositionEmbedding(WINDOW)]
    for _ in range(4):
        attend = md.Residual([md.LayerNorm(), md.SelfAttention(4, causal=True, weight_init="small_normal")])
        think = md.Residual([md.LayerNorm(), dense(512), md.GELU(), dense(128)])
        layers += [attend, think]
    return [*layers, md.LayerNorm(), dense(characters), md.Softmax()]


# --8<-- [end:models]


class WarmCosine(md.Schedule):
    """Rises to `lr` over the first twentieth of the steps, then falls along a cosine to a tenth of it."""

    def rate(self, step: float, length: int) -> float:
        warmup = length // 20
        if step < warmup:
            return self.lr * (step + 1) / warmup
        return self.lr * (0.55 + 0.45 * math.cos(math.pi * min(1, (step - warmup) / (length - warmup))))


class Recipe(NamedTuple):
    layers: Callable[[int], list[md.Layer]]
    window: int
    batch_size: int
    steps: int
    lr: float
    schedule: Callable[..., md.Schedule] = partial(md.OneCycle, warmup=0.05)


# --8<-- [start:recipes]
RECIPES = {
    "quick": Recipe(lstm, window=32, batch_size=32, steps=600, lr=0.015),
    "long": Recipe(lstm, window=32, batch_size=32, steps=4000, lr=0.008),
    "gpt": Recipe(gpt, window=WINDOW, batch_size=12, steps=2000, lr=0.001, schedule=WarmCosine),
}


def windows(tokens: np.ndarray, starts: np.ndarray, length: int) -> tuple[np.ndarray, np.ndarray]:
    """A window from each start, and as its labels the same window one character later."""
    places = starts[:, None] + np.arange(length)
    return tokens[places], tokens[places + 1]


def train(recipe: Recipe, tokens: np.ndarray, characters: int, seed: int) -> md.Sequential:
    schedule = recipe.schedule(recipe.lr, steps=recipe.steps)
    optimizer = md.AdamW(schedule, betas=(0.9, 0.99), weight_decay=0.1, clip_norm=1)
    model = md.Sequential(recipe.layers(characters), loss=md.CrossEntropy(), optimizer=optimizer, seed=seed)
    rng = np.random.default_rng(seed)
    while left := recipe.steps - optimizer.steps:
        starts = rng.integers(len(tokens) - recipe.window, size=recipe.batch_size * min(left, STEPS_PER_REPORT))
        history = model.fit(*windows(tokens, starts, recipe.window), batch_size=recipe.batch_size, verbose=False)
        print(f"step {optimizer.steps:,} of {recipe.steps:,}: training loss {history['loss'][-1]:.3f}", flush=True)
    return model


# --8<-- [end:recipes]


def read_text(file: Path | None) -> tuple[str, str]:
    """The text to learn, and its name."""
    if file:
        if b"\0" in file.read_bytes():  # which would pass for UTF-8
            raise ValueError(f"{file} has NUL bytes, so it is UTF-16, UTF-32 or not text. Save it as UTF-8.")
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
    parser.add_argument("--recipe", choices=RECIPES, default="quick")
    parser.add_argument("--steps", type=positive)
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

    recipe = RECIPES[flags.recipe]
    recipe = recipe._replace(steps=flags.steps or recipe.steps, lr=flags.lr or recipe.lr)
    model = train(recipe, training, len(alphabet), flags.seed)
    loss = model.evaluate(*windows(held_out, np.arange(0, len(held_out) - WINDOW, WINDOW), WINDOW))["loss"]
    print(f"Loss on the last tenth of {name}: {loss:.3f}\n")
    tokens = Writer(model, WINDOW, flags).continuation([index[character] for character in prompt])
    show(prompt, (alphabet[token] for token in tokens))
