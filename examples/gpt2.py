"""GPT-2, built from minidl's layers and filled with published weights, continues a prompt."""

from pathlib import Path

from published import as_text, read_config, read_tensors, read_tokenizer
from writing import Writer, parser_for_writing, show

import minidl as md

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
def gpt2(config: dict) -> md.Sequential:
    width, window, eps = config["n_embd"], config["n_positions"], config["layer_norm_epsilon"]
    layers = [table := md.Embedding(config["vocab_size"], width), md.PositionEmbedding(window)]
    for _ in range(config["n_layer"]):
        widen = md.Dense(config.get("n_inner") or 4 * width)
        layers.append(md.Residual([md.LayerNorm(eps=eps), md.SelfAttention(config["n_head"], causal=True)]))
        layers.append(md.Residual([md.LayerNorm(eps=eps), widen, md.GELU(), md.Dense(width)]))
    to_logits = md.Unembed(table) if config.get("tie_word_embeddings", True) else md.Dense(table.count, bias=False)
    return md.Sequential([*layers, md.LayerNorm(eps=eps), to_logits, md.Softmax()], input_shape=(window,))


# --8<-- [end:model]


def pretrained(source: str) -> md.Sequential:
    config, tensors = read_config(source, STANDARD), read_tensors(source, "transformer.")
    layers = [*(f"h.{block}.{part}" for block in range(config["n_layer"]) for part in BLOCK), "ln_f"]
    names = ["wte.weight", "wpe.weight", *(f"{layer}.{kind}" for layer in layers for kind in ("weight", "bias"))]
    untied = [] if config.get("tie_word_embeddings", True) else [tensors["lm_head.weight"].T]
    model = gpt2(config)
    model.set_weights([*(tensors[name] for name in names), *untied])
    return model


if __name__ == "__main__":
    parser = parser_for_writing(__doc__, length=40)
    parser.add_argument("prompt", nargs="?", default="The best way to learn how a neural network works is")
    parser.add_argument("--weights", default="distilbert/distilgpt2", help="a model on Hugging Face, or a folder")
    parser.add_argument("--save", type=Path, metavar="FILE", help="write the model as a minidl file")
    flags = parser.parse_args()

    try:
        config, tokenizer = read_config(flags.weights, STANDARD), read_tokenizer(flags.weights)
        model = pretrained(flags.weights)
        if flags.save:
            model.save(flags.save)
            print(f"Saved {flags.save}\n")
    except Exception as error:  # the Hub, tokenizers and safetensors each have errors of their own
        raise SystemExit(f"error: {error}") from None

    end_of_text = config["eos_token_id"]  # which also stands before a text's first token
    tokens = Writer(model, config["n_positions"], flags).continuation(
        tokenizer.encode(flags.prompt).ids or [end_of_text]
    )
    show(flags.prompt, as_text(tokens, tokenizer, end_of_text))
