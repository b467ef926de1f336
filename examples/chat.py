"""SmolLM2, a small Llama built from minidl's layers, answers questions. LoRA teaches it your own conversations.

python examples/chat.py "Why is the sky blue?"       # with no question, it talks until the input ends
python examples/chat.py --train conversations.jsonl --adapter mine.safetensors
python examples/chat.py --adapter mine.safetensors
"""

import json
import sys
from pathlib import Path

import numpy as np
from common import positive, rate
from published import as_text, read_config, read_tensors, read_tokenizer
from safetensors.numpy import load_file, save_file
from writing import Writer, parser_for_writing, show

import minidl as md

STANDARD = {"model_type": "llama", "hidden_act": "silu", "attention_bias": False, "mlp_bias": False}
STANDARD |= {"rope_scaling": None, "rope_type": "default", "rope_interleaved": False}
SYSTEM = "You are a helpful AI assistant named SmolLM, trained by Hugging Face"
START, END = "<|im_start|>", "<|im_end|>"
#: The most tokens in a conversation to train on, and the label of those that are not to be learned.
LONGEST, IGNORED = 1024, -1


# --8<-- [start:model]
def llama(config: dict, seed: int = 0) -> md.Sequential:
    width, inner, eps = config["hidden_size"], config["intermediate_size"], config["rms_norm_eps"]
    heads = {"heads": config["num_attention_heads"], "kv_heads": config.get("num_key_value_heads")}
    layers = [table := md.Embedding(config["vocab_size"], width)]
    for _ in range(config["num_hidden_layers"]):
        attention = md.SelfAttention(**heads, causal=True, rotary=config["rope_theta"], bias=False)
        gated = md.Parallel([[md.Dense(inner, bias=False), md.SiLU()], md.Dense(inner, bias=False)], merge="multiply")
        layers.append(md.Residual([md.RMSNorm(eps=eps), attention]))
        layers.append(md.Residual([md.RMSNorm(eps=eps), gated, md.Dense(width, bias=False)]))
    to_logits = md.Unembed(table) if config.get("tie_word_embeddings") else md.Dense(table.count, bias=False)
    return md.Sequential([*layers, md.RMSNorm(eps=eps), to_logits, md.Softmax()], input_shape=(1,), seed=seed)


# --8<-- [end:model]


def pretrained(source: str, seed: int = 0) -> md.Sequential:
    config, tensors = read_config(source, STANDARD), read_tensors(source, "model.")

    def joined(*names: str) -> np.ndarray:
        """PyTorch's matrices are the transposes of minidl's."""
        return np.concatenate([tensors[f"{name}.weight"] for name in names]).T

    weights = [tensors["embed_tokens.weight"]]
    for block in range(config["num_hidden_layers"]):
        at = f"layers.{block}."
        weights += [joined(at + "input_layernorm"), joined(*(f"{at}self_attn.{each}_proj" for each in "qkv"))]
        weights += [joined(at + "self_attn.o_proj"), joined(at + "post_attention_layernorm")]
        weights += [joined(f"{at}mlp.{each}_proj") for each in ("gate", "up", "down")]
    weights += [joined("norm")] if config.get("tie_word_embeddings") else [joined("norm"), joined("lm_head")]
    model = llama(config, seed)
    model.set_weights(weights)
    return model


# --8<-- [start:lora]
class LoRA(md.Layer):
    """A dense layer plus a product of two thin matrices, which starts at zero."""

    rowwise = traceable = stepwise = True

    def __init__(self, dense: md.Dense, rank: int) -> None:
        self.dense = dense
        self.lora_in, self.lora_out = md.Dense(rank, bias=False), md.Dense(dense.units, bias=False, weight_init="zeros")

    def forward(self, x: np.ndarray, ctx: md.Context) -> np.ndarray:
        return self.dense(x, ctx) + self.lora_out(self.lora_in(x, ctx), ctx)

    def output_shape(self, input_shape: tuple) -> tuple:  # so that no `replace` need run the layer to find it
        return self.dense.output_shape(input_shape)


def add_lora(model: md.Sequential, rank: int) -> None:
    """Freeze the model, and give each dense layer of its blocks a `LoRA` that learns."""
    model.trainable = False
    for dense in [layer for layer in model[:-2].walk() if isinstance(layer, md.Dense)]:
        model.replace(dense, LoRA(dense, rank))


def adapter_of(model: md.Sequential) -> dict[str, np.ndarray]:
    return {name: array for name, array in model.get_weights(named=True).items() if ".lora_" in name}


# --8<-- [end:lora]


def load_adapter(model: md.Sequential, file: Path) -> None:
    adapter = load_file(file)
    add_lora(model, rank=next((array.shape[1] for name, array in adapter.items() if ".lora_in." in name), 1))
    if adapter.keys() != adapter_of(model).keys():
        raise ValueError(f"{file} is not an adapter for this model. Make one with --train and the same --weights.")
    model.set_weights(adapter)


def turn(role: str, content: str) -> str:
    return f"{START}{role}\n{content}{END}\n"


def example(messages: list[dict], tokenizer, system: str) -> tuple[np.ndarray, np.ndarray]:
    """A conversation as a row of tokens, and as its labels each next token that is the assistant's."""
    tokens, labels = [], []
    if messages and messages[0]["role"] != "system":
        messages = [{"role": "system", "content": system}, *messages]
    for message in messages:
        role, content = message["role"], message["content"]
        if role not in ("system", "user", "assistant") or not isinstance(content, str):
            raise ValueError(f"a message is text from the system, user or assistant, but one is {message}")
        for text, is_said in (f"{START}{role}\n", False), (content + END, role == "assistant"), ("\n", False):
            ids = tokenizer.encode(text, add_special_tokens=False).ids
            tokens, labels = tokens + ids, labels + (ids if is_said else [IGNORED] * len(ids))
    if set(labels) <= {IGNORED}:
        raise ValueError("the assistant says nothing to learn from")
    if len(tokens) > LONGEST:
        raise ValueError(f"it has {len(tokens):,} tokens. Split it into conversations of at most {LONGEST:,}")
    filling = -len(tokens) % 64  # each length is compiled by itself, so there should be few
    return np.array([tokens + [0] * filling]), np.array([labels[1:] + [IGNORED] * (filling + 1)])


def read_conversations(file: Path, tokenizer, system: str) -> list[tuple[np.ndarray, np.ndarray]]:
    examples, form = [], '{"messages": [{"role": "user", "content": "..."}, {"role": "assistant", "content": "..."}]}'
    for number, line in enumerate(file.read_bytes().splitlines(), 1):
        try:
            if text := line.decode("utf-8-sig").strip():
                examples.append(example(json.loads(text)["messages"], tokenizer, system))
        except (json.JSONDecodeError, UnicodeDecodeError, KeyError, TypeError) as error:
            raise ValueError(f"Line {number} of {file} must be UTF-8 like {form}. ({error!r:.120})") from None
        except ValueError as error:
            raise ValueError(f"Line {number} of {file} cannot be learned: {error}.") from None
    if not examples:
        raise ValueError(f"{file} has no conversations. Write one on each line, like {form}.")
    return examples


def train(model: md.Sequential, examples: list, epochs: int, lr: float) -> None:
    schedule = md.OneCycle(lr, warmup=0.1, steps=epochs * len(examples))
    model.loss, model.optimizer = md.CrossEntropy(ignore=IGNORED), md.Adam(schedule, clip_norm=1)
    for epoch in range(1, epochs + 1):
        losses = [model.train_step(*examples[i]) for i in model.rng.permutation(len(examples))]
        print(f"epoch {epoch} of {epochs}: loss {np.mean(losses):.3f}", flush=True)


def talk(writer: Writer, tokenizer, system: str, questions) -> None:
    """Answer each question. The writer carries the conversation, so nothing is read twice."""
    before, end = turn("system", system), tokenizer.token_to_id(END)
    for question in filter(None, map(str.strip, questions)):
        prompt = tokenizer.encode(f"{before}{turn('user', question)}{START}assistant\n", add_special_tokens=False)
        show("", as_text(writer.continuation(prompt.ids), tokenizer, end))
        before = "\n" if writer.tokens[-1] == end else f"{END}\n"


if __name__ == "__main__":
    parser = parser_for_writing(__doc__, length=200, temperature=0.2)
    parser.add_argument("question", nargs="?")
    parser.add_argument("--weights", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="on Hugging Face, or a folder")
    parser.add_argument("--system", default=SYSTEM, help="what the model is told first")
    parser.add_argument("--adapter", type=Path, metavar="FILE", help="LoRA's weights: written by --train, else read")
    parser.add_argument("--train", type=Path, metavar="FILE", help='a line of JSON for each conversation: "messages"')
    parser.add_argument("--rank", type=positive, default=8, help="of LoRA's matrices: %(default)s")
    parser.add_argument("--epochs", type=positive, default=3, help="of one conversation at a time: %(default)s")
    parser.add_argument("--lr", type=rate, default=0.002, help="the peak learning rate: %(default)s")
    flags = parser.parse_args()
    if flags.train and not (flags.adapter and flags.adapter.parent.is_dir() and not flags.adapter.exists()):
        parser.error("--train needs --adapter, with the name of a new file in a folder that exists")

    try:
        config, tokenizer = read_config(flags.weights, STANDARD), read_tokenizer(flags.weights)
        if tokenizer.token_to_id(END) is None:
            raise ValueError(f"{flags.weights} does not end its turns with {END}. Choose a model like SmolLM2.")
        examples = flags.train and read_conversations(flags.train, tokenizer, flags.system)
        model = pretrained(flags.weights, flags.seed)
        if flags.adapter and not flags.train:
            load_adapter(model, flags.adapter)
    except Exception as error:  # the Hub, tokenizers and safetensors each have errors of their own
        raise SystemExit(f"error: {error}") from None

    if flags.train:
        add_lora(model, flags.rank)
        train(model, examples, flags.epochs, flags.lr)
        save_file(adapter_of(model), flags.adapter)
        print(f"Saved {flags.adapter}")
    if flags.question or not flags.train:
        if not flags.question and sys.stdin.isatty():
            print("Type a question and press Enter. Ctrl-D ends the conversation.")
        writer = Writer(model, config["max_position_embeddings"], flags)
        talk(writer, tokenizer, flags.system, [flags.question] if flags.question else sys.stdin)
