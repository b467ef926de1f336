"""What the language models share: how they continue a text, and the flags for that."""

import argparse
import itertools
import sys
from collections.abc import Iterable, Iterator

import numpy as np
from common import positive

from minidl import Sequential


def continuation(model: Sequential, prompt: list[int], window: int, flags: argparse.Namespace) -> Iterator[int]:
    """Tokens, each drawn from what the model expects after the last `window`. It ends in Dense and Softmax."""
    body, to_logits = model[:-2], model[-2:-1]
    tokens, rng = list(prompt), np.random.default_rng(flags.seed)
    for _ in range(flags.length):
        last_step = body.predict([tokens[-window:]])[:, -1:]
        logits = to_logits.predict(last_step)[0, 0]
        # The largest logit after adding Gumbel noise is a draw from softmax(logits / temperature).
        tokens.append(int(np.argmax(logits + flags.temperature * rng.gumbel(size=len(logits)))))
        yield tokens[-1]


def show(prompt: str, pieces: Iterable[str]) -> None:
    """Print the prompt, and what follows it as it comes."""
    sys.stdout.reconfigure(errors="replace")  # the output's encoding may lack some characters
    for piece in itertools.chain([prompt], pieces):
        print(piece, end="", flush=True)
    print()


def parser_for_writing(description: str | None, length: int) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--length", type=positive, default=length, help="how many tokens to write")
    parser.add_argument("--temperature", type=non_negative, default=0.8, help="0 always takes the likeliest token")
    parser.add_argument("--seed", type=int, default=1)
    return parser


def non_negative(text: str) -> float:
    """A finite number, 0 or above."""
    if not 0 <= float(text) < np.inf:
        raise ValueError
    return float(text)
