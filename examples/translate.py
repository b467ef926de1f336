"""An encoder-decoder transformer learns to put dates into Italian, one character at a time.

The dates are generated, each in one of several styles. It is scored on days that it has never seen in any style.

It is several times faster with the compiled kernels: pip install ".[fast]"
"""

import argparse
import string
import time
from datetime import date, timedelta
from pathlib import Path

import numpy as np
from common import positive, require_plots

import minidl as md

STYLES = ["{:%B} {day}, {:%Y}", "{:%a} {day} {:%b %Y}", "{:%Y-%m-%d}", "{:%m}/{day}/{:%Y}", "{:%A, %d %B %Y}"]
MONTHS = "gennaio febbraio marzo aprile maggio giugno luglio agosto settembre ottobre novembre dicembre"
PADDING, START, END = "_^$"
ALPHABET = PADDING + START + END + string.ascii_lowercase + string.digits + " ,-/"
LONGEST_SOURCE, LONGEST_TARGET, HELD_OUT = 28, 18, 2000


def embedding(width: int, steps: int) -> list[md.Layer]:
    return [md.Embedding(len(ALPHABET), width, padding=ALPHABET.index(PADDING)), md.PositionEmbedding(steps)]


def attend(heads: int, causal: bool = False) -> md.Layer:
    return md.Residual([md.LayerNorm(), md.SelfAttention(heads, causal=causal)])


def think(width: int) -> md.Layer:
    return md.Residual([md.LayerNorm(), md.Dense(2 * width), md.ReLU(), md.Dense(width)])


class Transformer(md.Layer):
    """From a source and the start of its translation, the scores of the character that follows each step."""

    rowwise = traceable = True

    def __init__(self, width: int = 48, heads: int = 4) -> None:
        self.encoder = md.Sequential([*embedding(width, LONGEST_SOURCE), attend(heads), think(width), md.LayerNorm()])
        self.decoder = md.Sequential([*embedding(width, LONGEST_TARGET), attend(heads, causal=True)])
        self.norm, self.consult = md.LayerNorm(), md.CrossAttention(heads)
        self.head = md.Sequential([think(width), md.LayerNorm(), md.Dense(len(ALPHABET))])

    def forward(self, x: tuple[np.ndarray, np.ndarray], ctx: md.Context) -> np.ndarray:
        source, written = x
        memory, is_real = self.encoder(source, ctx), source != ALPHABET.index(PADDING)
        steps = self.decoder(written, ctx)
        steps = steps + self.consult((self.norm(steps, ctx), memory, is_real), ctx)
        return self.head(steps, ctx)


def make_dates(rng: np.random.Generator) -> list[tuple[str, str]]:
    """Each day from 1900 to 2099 once, in a random order and style, with its translation."""
    first, months, pairs = date(1900, 1, 1), MONTHS.split(), []
    for number in rng.permutation((date(2100, 1, 1) - first).days):
        day = first + timedelta(int(number))
        source = STYLES[rng.integers(len(STYLES))].format(day, day, day=day.day)
        pairs.append((source.lower(), f"{day.day} {months[day.month - 1]} {day.year}"))
    return pairs


def encode(texts: list[str], steps: int) -> np.ndarray:
    return np.array([[ALPHABET.index(character) for character in text.ljust(steps, PADDING)] for text in texts])


def examples(pairs: list[tuple[str, str]]) -> tuple[tuple[np.ndarray, np.ndarray], np.ndarray]:
    """The inputs and the labels. The decoder is shown the right translation, one step late."""
    sources = encode([source for source, _ in pairs], LONGEST_SOURCE)
    written = encode([START + target for _, target in pairs], LONGEST_TARGET)
    return (sources, written), encode([target + END for _, target in pairs], LONGEST_TARGET)


def translate(model: md.Sequential, texts: list[str]) -> list[str]:
    """Greedy decoding: write the likeliest character, and ask again."""
    sources, written = encode(texts, LONGEST_SOURCE), encode([START] * len(texts), LONGEST_TARGET + 1)
    first = ALPHABET.index(END)  # padding and the start are never written
    for step in range(LONGEST_TARGET):
        scores = model.predict((sources, written[:, :-1]))[:, step]
        written[:, step + 1] = first + scores[:, first:].argmax(axis=1)
    return ["".join(ALPHABET[index] for index in row[1:]).partition(END)[0] for row in written]


def save_attention(model: md.Sequential, source: str, path: Path) -> None:
    """Draw where in the source the decoder looks as it writes each character."""
    (answer,) = translate(model, [source])
    x = encode([source], LONGEST_SOURCE), encode([START + answer[:-1]], LONGEST_TARGET)
    path.parent.mkdir(parents=True, exist_ok=True)
    md.plot.attention(model, x, answer, source, layer=model[0].consult).savefig(path)
    print(f"Saved {path}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--epochs", type=positive, default=1)
    parser.add_argument("--validate", action="store_true", help="score on other days than the test's, for tuning")
    parser.add_argument("--picture", type=Path, metavar="FILE", help="draw the decoder's attention on one date")
    flags = parser.parse_args()
    if flags.picture:
        require_plots(parser)

    dates = make_dates(np.random.default_rng(0))  # the same split for every seed
    test, validation, training = dates[:HELD_OUT], dates[HELD_OUT : 2 * HELD_OUT], dates[2 * HELD_OUT :]
    model, started = md.Sequential([Transformer(), md.Softmax()], seed=flags.seed), time.perf_counter()
    optimizer = md.AdamW(md.OneCycle(0.005, epochs=flags.epochs), betas=(0.9, 0.98), clip_norm=1)
    model.fit(*examples(training), loss=md.CrossEntropy(), optimizer=optimizer, epochs=flags.epochs, batch_size=64)
    print(f"Trained in {time.perf_counter() - started:.1f} s\n")

    name, pairs = ("Validation", validation) if flags.validate else ("Test", test)
    answers = translate(model, [source for source, _ in pairs])
    for (source, _), answer in zip(pairs[:8], answers, strict=False):
        print(f"{source:>{LONGEST_SOURCE}}  ->  {answer}")
    right = sum(answer == target for (_, target), answer in zip(pairs, answers, strict=True))
    print(f"\n{name} dates exactly right: {right:,} / {len(pairs):,} ({right / len(pairs):.2%})")
    if flags.picture:
        save_attention(model, pairs[0][0], flags.picture)
