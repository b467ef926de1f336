import argparse
import io
import json

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from strategies import assert_close

import minidl

pytest.importorskip("huggingface_hub")
pytest.importorskip("tokenizers")
bfloat16 = pytest.importorskip("ml_dtypes").bfloat16

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONFIG = {"model_type": "llama", "vocab_size": 258, "hidden_size": 16, "intermediate_size": 24, "rms_norm_eps": 1e-3}
CONFIG |= {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2, "rope_theta": 100.0}
CONFIG |= {"max_position_embeddings": 256, "tie_word_embeddings": True}
TALK = [{"role": "user", "content": "Who?"}, {"role": "assistant", "content": "Pip"}]
LINE = json.dumps({"messages": TALK})
SMALL = ["--weights", ".", "--system", "Hi", "--temperature", "0"]


def write_random_llama(folder, **settings):
    """A folder like a published one, but for its tokenizer."""
    config = CONFIG | settings
    block = {"input_layernorm": (16,), "post_attention_layernorm": (16,), "mlp.down_proj": (16, 24)}
    block |= {f"self_attn.{each}_proj": (8 if each in "kv" else 16, 16) for each in "qkvo"}
    block |= {"mlp.gate_proj": (24, 16), "mlp.up_proj": (24, 16)}
    shapes = {f"model.layers.{i}.{name}": shape for i in range(2) for name, shape in block.items()}
    shapes |= {"model.embed_tokens": (258, 16), "model.norm": (16,)}
    shapes |= {} if config["tie_word_embeddings"] else {"lm_head": (258, 16)}
    rng = np.random.default_rng(0)
    tensors = {f"{name}.weight": rng.normal(len(shape) == 1, 0.3, shape) for name, shape in shapes.items()}
    save_file({name: a.astype(bfloat16) for name, a in tensors.items()}, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config))


@pytest.fixture
def tokenizer(byte_tokenizer, tmp_path):
    write_random_llama(tmp_path)
    return byte_tokenizer("<|im_start|>", "<|im_end|>")


def in_transformers(source):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    return torch, transformers.LlamaForCausalLM.from_pretrained(source, dtype=torch.float32).requires_grad_(False)


NEWER = {"rope_parameters": {"rope_type": "default", "rope_theta": 7.0}, "tie_word_embeddings": False}


@pytest.mark.parametrize("settings", [{}, NEWER], ids=["tied", "untied"])
def test_random_weights_give_the_logits_of_transformers(imported, tmp_path, backend, settings):
    write_random_llama(tmp_path, **settings)
    (torch, reference), tokens = in_transformers(tmp_path), np.random.default_rng(0).integers(258, size=(3, 24))
    logits = imported("chat").pretrained(str(tmp_path))[:-1].predict(tokens)
    np.testing.assert_allclose(logits, reference(torch.tensor(tokens)).logits, rtol=0, atol=1e-4)


@pytest.mark.slow
def test_smollm_gives_the_logits_and_the_greedy_tokens_of_transformers(imported, downloaded, backend):
    downloaded(SMOL, "config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors")
    (torch, reference), chat = in_transformers(SMOL), imported("chat")
    tokenizer, question = (
        pytest.importorskip("transformers").AutoTokenizer.from_pretrained(SMOL),
        "Why is the sky blue?",
    )
    text = f"{chat.turn('system', chat.SYSTEM)}{chat.turn('user', question)}{chat.START}assistant\n"
    asked = [{"role": "user", "content": question}]
    assert text == tokenizer.apply_chat_template(asked, tokenize=False, add_generation_prompt=True)
    model, prompt = chat.pretrained(SMOL), tokenizer.encode(text)
    expected = reference.generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=50, eos_token_id=None)
    writer = chat.Writer(model, 8192, argparse.Namespace(length=50, temperature=0, seed=0))
    assert prompt + list(writer.continuation(prompt)) == expected[0].tolist()
    difference = abs(model[:-1].predict(expected.numpy()) - reference(expected).logits.numpy()).max()
    print(f"{SMOL}, {tuple(expected.shape)}: logits differ by at most {difference:.1e}")
    assert difference < 1e-3


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["numba"], indirect=True)
def test_smollm_is_compiled_and_the_back_ends_agree(imported, downloaded, backend, monkeypatch, capsys):
    downloaded(SMOL, "config.json", "model.safetensors")
    model, tokens = imported("chat").pretrained(SMOL)[:-1], np.random.default_rng(0).integers(49152, size=(2, 20))
    compiled = model.predict(tokens)
    model.summary()
    assert capsys.readouterr().out.endswith("\ncompiled\n")
    monkeypatch.setenv("MINIDL_BACKEND", "numpy")
    np.testing.assert_allclose(compiled, model.predict(tokens), rtol=0, atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("has_lora", [False, True])
def test_a_small_llama_resumes_bit_for_bit(imported, backend, has_lora, tmp_path, capsys):
    chat, tokens = imported("chat"), np.random.default_rng(0).integers(258, size=(12, 10))
    model = chat.llama(CONFIG)
    if has_lora:
        chat.add_lora(model, 2)
    recipe = {"x": tokens[:, :-1], "y": tokens[:, 1:], "batch_size": 4, "verbose": False}
    model.fit(**recipe, loss=minidl.CrossEntropy(), optimizer=minidl.Adam(0.01))
    model.save(tmp_path / "model")
    loaded = minidl.load(tmp_path / "model")
    for each in model, loaded:
        each.fit(**recipe)
    assert_close(loaded.get_weights(), model.get_weights(), 0)
    loaded.summary()
    assert capsys.readouterr().out.endswith("\ncompiled\n") == (backend == "numba")


def test_each_answer_follows_the_whole_conversation(run, imported, tokenizer, tmp_path, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("One\n\nTwo\n"))
    output, model = run("chat", *SMALL, "--length", "5"), imported("chat").pretrained(str(tmp_path))
    tokens, answers = tokenizer.encode("<|im_start|>system\nHi").ids, ""
    for question in "One", "Two":
        tokens += tokenizer.encode(f"<|im_end|>\n<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n").ids
        for _ in range(5):
            tokens.append(int(model.predict([tokens])[0, -1].argmax()))
        answers += "".join(imported("published").as_text(iter(tokens[-5:]), tokenizer, 257)) + "\n"
    assert output == answers != "\n\n"


def test_an_adapter_learns_an_answer_and_is_saved_alone(run, tokenizer, tmp_path):
    (tmp_path / "talks").write_text(f"\ufeff{LINE}\r\n\r\n{LINE}", encoding="utf-8")
    output = run("chat", "Who?", *SMALL, "--train", "talks", "--adapter", "lora", "--epochs", "30", "--lr", "0.05")
    assert output.endswith("Saved lora\nPip\n")
    assert sum(array.size for array in load_file(tmp_path / "lora").values()) == 2 * 3 * 8 * (16 + 24)
    assert run("chat", "Who?", *SMALL, "--adapter", "lora") == "Pip\n"
    assert "a new file" in run("chat", *SMALL, "--train", "talks", "--adapter", "lora", succeeds=False)
    assert "not an adapter" in run("chat", *SMALL, "--adapter", "model.safetensors", succeeds=False)


def test_lora_changes_no_output_and_is_all_that_learns(imported):
    chat = imported("chat")
    model = chat.llama(CONFIG)
    before = model.predict([[1, 2, 3]])
    chat.add_lora(model, 2)
    np.testing.assert_array_equal(model.predict([[1, 2, 3]]), before)
    start = model.get_weights(named=True)
    chat.train(model, [(np.array([[1, 2, 3]]), np.array([[2, 3, 4]]))], epochs=3, lr=0.01)
    changed = {name for name, array in model.get_weights(named=True).items() if (array != start[name]).any()}
    assert changed == set(chat.adapter_of(model))


def test_only_the_assistants_words_are_labels(imported, tokenizer):
    tokens, labels = imported("chat").example([*TALK, *TALK], tokenizer, "Hi")
    assert labels[labels >= 0].tolist() == tokenizer.encode("Pip<|im_end|>" * 2).ids
    np.testing.assert_array_equal(np.roll(tokens, -1)[labels >= 0], labels[labels >= 0])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("\n", "has no conversations"),
        (f"{LINE}\n{LINE[:-1]}", "Line 2 of talks must be UTF-8 like"),
        (json.dumps(TALK), "Line 1 of talks must be"),
        (LINE.replace("assistant", "bot"), "but one is {'role': 'bot'"),
        (LINE.replace('"Pip"', "null"), "'content': None"),
        (json.dumps({"messages": TALK[:1]}), "the assistant says nothing"),
        (LINE.replace("Pip", "a" * 1024), "at most 1,024"),
    ],
    ids=range(7),
)
def test_a_wrong_conversation_is_named(run, tokenizer, tmp_path, text, message):
    (tmp_path / "talks").write_text(text)
    assert message in run("chat", *SMALL, "--train", "talks", "--adapter", "lora", succeeds=False)
    assert not (tmp_path / "lora").exists()


def test_another_network_is_refused(run, byte_tokenizer, tmp_path):
    byte_tokenizer("</s>")
    write_random_llama(tmp_path)
    assert "does not end its turns with <|im_end|>" in run("chat", *SMALL, succeeds=False)
    write_random_llama(tmp_path, rope_parameters={"rope_type": "llama3"})
    assert "rope_type='default', but . has 'llama3'" in run("chat", *SMALL, succeeds=False)
