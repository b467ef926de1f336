"""GPT-2, built from minidl's layers and filled with published weights, continues a prompt."""

import json
from pathlib import Path

import numpy as np
from safetensors import safe_open
from writing import continuation, parser_for_writing, show

from minidl import GELU, Dense, Embedding, LayerNorm, PositionEmbedding, Residual, SelfAttention, Sequential, Softmax

try:
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer
except ImportError as error:
    raise SystemExit(f'error: {error}. Install what this example needs with: pip install ".[examples]"') from None

#: The settings in config.json that would make another network, each with GPT-2's own value.
STANDARD = {
    "model_type": "gpt2",
    "activation_function": "gelu_new",
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
}
#: A block's weights in the published file. They have minidl's order and layouts.
BLOCK = ["ln_1", "attn.c_attn", "attn.c_proj", "ln_2", "mlp.c_fc", "mlp.c_proj"]


# --8<-- [start:model]
def gpt2(config: dict) -> Sequential:
    tokens, width, window, eps = (config[key] for key in ("vocab_size", "n_embd", "n_positions", "layer_norm_epsilon"))

    def block() -> list[Residual]:
        return [
            Residual([LayerNorm(eps=eps), SelfAttention(config["n_head"], causal=True)]),
            Residual([LayerNorm(eps=eps), Dense(config.get("n_inner") or 4 * width), GELU(), Dense(width)]),
        ]

    blocks = [layer for _ in range(config["n_layer"]) for layer in block()]
    return Sequential(
        [Embedding(tokens, width), PositionEmbedding(window), *blocks, LayerNorm(eps=eps), Dense(tokens), Softmax()],
        input_shape=(window,),
    )


# --8<-- [end:model]


def read_weights(file: Path, config: dict) -> list[np.ndarray]:
    """The published weights, in the order of `set_weights`."""
    layers = [*(f"h.{block}.{part}" for block in range(config["n_layer"]) for part in BLOCK), "ln_f"]
    names = ["wte.weight", "wpe.weight", *(f"{layer}.{kind}" for layer in layers for kind in ("weight", "bias"))]
    # GPT-2's last layer has no bias, and unless it is untied, no matrix but the embedding's transpose.
    names.append("wte.weight" if config.get("tie_word_embeddings", True) else "lm_head.weight")
    with safe_open(file, "numpy") as tensors:
        stored = {name.removeprefix("transformer."): name for name in tensors.keys()}  # noqa: SIM118
        *arrays, output = (tensors.get_tensor(stored.get(name, name)) for name in names)
    return [*arrays, output.T, np.zeros(len(output))]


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


def read_config(source: str) -> dict:
    try:
        config = json.loads(find(source, "config.json").read_bytes())
    except json.JSONDecodeError as error:
        raise ValueError(f"The config.json of {source} is not JSON. {error}") from None
    for key, value in STANDARD.items():
        if config.get(key, value) != value:
            raise ValueError(f"GPT-2 has {key}={value!r}, but {source} has {config[key]!r}. Choose another model.")
    return config


def pretrained(source: str) -> Sequential:
    config = read_config(source)
    file, model = find(source, "model.safetensors"), gpt2(config)
    model.set_weights(read_weights(file, config))
    return model


if __name__ == "__main__":
    parser = parser_for_writing(__doc__, length=40)
    parser.add_argument("prompt", nargs="?", default="The best way to learn how a neural network works is")
    parser.add_argument("--weights", default="distilbert/distilgpt2", help="a model on Hugging Face, or a folder")
    parser.add_argument("--save", type=Path, metavar="FILE", help="write the model as a minidl file")
    flags = parser.parse_args()

    try:
        config = read_config(flags.weights)
        tokenizer = Tokenizer.from_file(find(flags.weights, "tokenizer.json")).compile()
        model = pretrained(flags.weights)
        if flags.save:
            model.save(flags.save)
            print(f"Saved {flags.save}\n")
    except Exception as error:  # the Hub, tokenizers and safetensors each have errors of their own
        raise SystemExit(f"error: {error}") from None

    end_of_text = config["eos_token_id"]  # which also stands before a text's first token
    tokens = continuation(model, tokenizer.encode(flags.prompt).ids or [end_of_text], config["n_positions"], flags)
    decoder = tokenizer.decode_stream(skip_special_tokens=True)  # holds back a character that spans several tokens
    show(flags.prompt, (decoder.step(token) or "" for token in iter(tokens.__next__, end_of_text)))
