"""What the examples with published language models share: finding their files, and reading them."""

import json
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file

try:
    import ml_dtypes  # noqa: F401  # gives NumPy bfloat16
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer
except ImportError as error:
    raise SystemExit(f'error: {error}. Install what this example needs with: pip install ".[examples]"') from None


def find(source: str, name: str) -> Path:
    """A file in the folder `source`, or else from the Hugging Face model of that name, downloaded once."""
    if Path(source).is_dir():
        if not Path(source, name).is_file():
            raise OSError(f"The folder {source} needs config.json, tokenizer.json and model.safetensors: no {name}.")
        return Path(source, name)
    try:
        return Path(hf_hub_download(source, name))
    except (OSError, ValueError) as error:
        raise OSError(f"{source} is not a folder, and its {name} could not be downloaded. {error}") from None


def read_config(source: str, standard: dict) -> dict:
    """The settings, provided that those which would make another network have their `standard` values."""
    try:
        config = json.loads(find(source, "config.json").read_bytes())
    except json.JSONDecodeError as error:
        raise ValueError(f"The config.json of {source} is not JSON. {error}") from None
    config |= config.get("rope_parameters") or {}  # where newer files keep these
    for key, value in standard.items():
        if config.get(key, value) != value:
            raise ValueError(f"This network has {key}={value!r}, but {source} has {config[key]!r}. Choose another.")
    return config


def read_tensors(source: str, prefix: str) -> dict[str, np.ndarray]:
    """The weights by their published names, less a prefix that only some files have."""
    return {name.removeprefix(prefix): array for name, array in load_file(find(source, "model.safetensors")).items()}


def read_tokenizer(source: str):
    return Tokenizer.from_file(find(source, "tokenizer.json")).compile()


def as_text(tokens: Iterator[int], tokenizer, end: int) -> Iterator[str]:
    """The text of each token as it comes, up to the token `end`."""
    decoder = tokenizer.decode_stream(skip_special_tokens=True)  # holds back a character that spans several tokens
    for token in tokens:
        if token == end:
            return
        yield decoder.step(token) or ""
