"""What the language models share: how they continue a text, and the flags for that."""

import argparse
import itertools
import sys
from collections.abc import Iterable, Iterator

import numpy as np
from common import positive

from minidl import Sequential


class Writer:
    """Continues a text with a model that ends in its logits and a Softmax, and can read `window` tokens."""

    def __init__(self, model: Sequential, window: int, flags: argparse.Namespace) -> None:
        self.body, self.to_logits, self.window = model[:-2], model[-2:-1], window
        self.length, self.temperature, self.rng = flags.length, flags.temperature, np.random.default_rng(flags.seed)
        #: The text so far, how much of it the model has read, and what it carries of that.
        self.tokens, self.read, self.state = [], 0, None

    # --8<-- [start:continuation]
    def continuation(self, prompt: list[int]) -> Iterator[int]:
        """Add the prompt to the text, and then tokens, each drawn from what the model expects next."""
        self.tokens += prompt
        for _ in range(self.length):
            if len(self.tokens) > self.window:  # start again from the later half
                self.tokens, self.read, self.state = self.tokens[-self.window // 2 :], 0, None
            outputs, self.state = self.body.advance([self.tokens[self.read :]], self.state)
            self.read, logits = len(self.tokens), self.to_logits.predict(outputs[:, -1:])[0, 0]
            # The largest logit after adding Gumbel noise is a draw from softmax(logits / temperature).
            self.tokens.append(int(np.argmax(logits + self.temperature * self.rng.gumbel(size=len(logits)))))
            yield self.tokens[-1]

    # --8<-- [end:continuation]


def show(prompt: str, pieces: Iterable[str]) -> None:
    """Print the prompt, and what follows it as it comes."""
    sys.stdout.reconfigure(errors="replace")  # the output's encoding may lack some characters
    for piece in itertools.chain([prompt], pieces):
        print(piece, end="", flush=True)
    print()


def parser_for_writing(description: str | None, length: int, temperature: float = 0.8) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--length", type=positive, default=length, help="the most tokens to write: %(default)s")
    parser.add_argument(
        "--temperature", type=non_negative, default=temperature, help="%(default)s; 0 takes the likeliest token"
    )
    parser.add_argument("--seed", type=int, default=1, help="drives the draws, and the training")
    return parser


def non_negative(text: str) -> float:
    """A finite number, 0 or above."""
    if not 0 <= float(text) < np.inf:
        raise ValueError
    return float(text)
