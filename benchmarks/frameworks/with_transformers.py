"""transformers on PyTorch, which only writes: its Llama, with its cache and the logits of the last step alone."""

import numpy as np
import torch
from arrays import initial_weight
from transformers import LlamaConfig, LlamaForCausalLM
from workloads import Llama

from frameworks.with_torch import Trainer as TorchTrainer


class Writer:
    settings = TorchTrainer.settings

    def __init__(self, llama: Llama, x: np.ndarray, y: None) -> None:
        self.pieces = [torch.from_numpy(piece) for piece in llama.pieces(x)]
        config = LlamaConfig(
            vocab_size=llama.tokens,
            hidden_size=llama.width,
            intermediate_size=llama.inner,
            num_hidden_layers=llama.blocks,
            num_attention_heads=llama.heads,
            num_key_value_heads=llama.kv_heads,
            rope_parameters={"rope_type": "default", "rope_theta": llama.rotary},
            tie_word_embeddings=True,
        )
        self.model = LlamaForCausalLM(config).eval().requires_grad_(False)
        self.model.model.embed_tokens.weight.copy_(torch.from_numpy(initial_weight(llama.tokens, llama.width)))
        for block in self.model.model.layers:
            attention, mlp = block.self_attn, block.mlp
            initialize(attention.q_proj, attention.k_proj, attention.v_proj)
            for linear in (attention.o_proj, mlp.gate_proj, mlp.up_proj, mlp.down_proj):
                initialize(linear)

    @torch.inference_mode()
    def write(self) -> np.ndarray:
        cache = None
        for piece in self.pieces:
            outputs = self.model(piece, cache=cache, use_cache=True, logits_to_keep=1)
            cache = outputs.cache
        return outputs.logits.numpy()


def initialize(*linears: torch.nn.Linear) -> None:
    """Share out the columns of the one matrix that minidl has for these layers."""
    widths = [linear.out_features for linear in linears]
    joined = torch.from_numpy(initial_weight(linears[0].in_features, sum(widths)))
    for linear, weight in zip(linears, joined.T.split(widths), strict=True):
        linear.weight.copy_(weight)
