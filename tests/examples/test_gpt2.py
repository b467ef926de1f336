import json

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import minidl

pytest.importorskip("huggingface_hub")
pytest.importorskip("ml_dtypes")
pytest.importorskip("tokenizers")

CONFIG = {"model_type": "gpt2", "vocab_size": 257, "n_embd": 16, "n_positions": 24, "n_layer": 2, "n_head": 4}
CONFIG |= {"layer_norm_epsilon": 1e-3, "bos_token_id": 256, "eos_token_id": 256}


def write_random_gpt2(folder, prefix="transformer.", **settings):
    """A folder like a published one, but for its tokenizer."""
    config, d = CONFIG | settings, CONFIG["n_embd"]
    inner = config.get("n_inner", 4 * d)
    block = {"ln_1": (d,), "attn.c_attn": (d, 3 * d), "attn.c_proj": (d, d)}
    block |= {"ln_2": (d,), "mlp.c_fc": (d, inner), "mlp.c_proj": (inner, d)}
    layers = {f"h.{i}.{name}": shape for i in range(2) for name, shape in block.items()} | {"ln_f": (d,)}
    shapes = {f"{prefix}wte.weight": (257, d), f"{prefix}wpe.weight": (24, d)}
    for name, shape in layers.items():
        shapes |= {f"{prefix}{name}.weight": shape, f"{prefix}{name}.bias": shape[-1:]}
    if not config.get("tie_word_embeddings", True):
        shapes["lm_head.weight"] = (257, d)
    rng = np.random.default_rng(0)
    tensors = {name: rng.normal(0, 0.5, shape).astype(np.float32) for name, shape in shapes.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config))


@pytest.fixture
def tokenizer(byte_tokenizer):
    return byte_tokenizer("<|endoftext|>")


def assert_logits_match_transformers(model, source, batches, tolerance):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    reference = transformers.GPT2LMHeadModel.from_pretrained(source).eval()
    for tokens in batches:
        with torch.no_grad():
            expected = reference(torch.tensor(tokens)).logits.numpy()
        logits = model[:-1].predict(tokens)
        print(f"{source}, {np.shape(tokens)}: logits differ by at most {abs(logits - expected).max():.1e}")
        np.testing.assert_allclose(logits, expected, rtol=0, atol=tolerance)


@pytest.mark.parametrize("settings", [{}, {"prefix": ""}, {"n_inner": 10, "tie_word_embeddings": False}], ids=str)
def test_random_weights_give_the_logits_of_transformers(imported, tmp_path, backend, settings):
    write_random_gpt2(tmp_path, **settings)
    batches = [np.random.default_rng(0).integers(257, size=shape) for shape in [(1, 1), (3, 24)]]
    assert_logits_match_transformers(imported("gpt2").pretrained(str(tmp_path)), tmp_path, batches, 1e-4)


def test_float16_weights_are_read(imported, tmp_path):
    write_random_gpt2(tmp_path)
    exact, file = imported("gpt2").pretrained(str(tmp_path)), tmp_path / "model.safetensors"
    save_file({name: array.astype(np.float16) for name, array in load_file(file).items()}, file)
    for got, wanted in zip(imported("gpt2").pretrained(str(tmp_path)).get_weights(), exact.get_weights(), strict=True):
        np.testing.assert_array_equal(got, wanted.astype(np.float16))


@pytest.mark.slow
def test_published_weights_give_the_logits_of_transformers_through_a_file(imported, downloaded, tmp_path, backend):
    transformers, published = pytest.importorskip("transformers"), "distilbert/distilgpt2"
    downloaded(published, "config.json", "tokenizer.json", "model.safetensors")
    example, file = imported("gpt2"), tmp_path / "gpt2.safetensors"
    example.pretrained(published).save(file)
    model = minidl.load(file)
    file.unlink()
    text = (imported("char_model").MANUAL.parent / "LICENSE").read_text()
    tokens = np.array(transformers.AutoTokenizer.from_pretrained(published).encode(text))
    assert_logits_match_transformers(model, published, [tokens[None, :7], tokens[:200].reshape(2, 100)], 1e-3)


@pytest.mark.parametrize("prompt", ["", "Café", "A prompt that is longer than the model's positions"])
def test_continues_a_prompt_with_the_model_that_it_saves(run, tokenizer, tmp_path, prompt):
    write_random_gpt2(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    tensors["transformer.wte.weight"][94:] *= 0.01  # so that it writes only the printable ASCII characters
    save_file(tensors, tmp_path / "model.safetensors")
    output = run("gpt2", prompt, "--weights", ".", "--temperature", "0", "--length", "30", "--save", "saved")
    model, tokens = minidl.load(tmp_path / "saved"), tokenizer.encode(prompt).ids or [256]
    start = 0
    for _ in range(30):
        start = len(tokens) - 12 if len(tokens) - start > 24 else start
        tokens.append(int(model.predict([tokens[start:]])[0, -1].argmax()))
    assert output == f"Saved saved\n\n{tokenizer.decode(tokens)}\n"


def test_a_character_of_several_tokens_is_written_whole(run, imported, tokenizer, tmp_path, monkeypatch):
    write_random_gpt2(tmp_path)
    monkeypatch.setattr(imported("writing").Writer, "continuation", lambda *_: iter(tokenizer.encode("é€").ids))
    assert run("gpt2", "Caf", "--weights", ".") == "Café€\n"


def test_stops_at_the_end_of_a_text(run, imported, tokenizer, tmp_path):
    write_random_gpt2(tmp_path)
    likeliest = imported("gpt2").pretrained(str(tmp_path)).predict([tokenizer.encode("Hi").ids])[0, -1].argmax()
    write_random_gpt2(tmp_path, eos_token_id=int(likeliest))
    assert run("gpt2", "Hi", "--weights", ".", "--temperature", "0") == "Hi\n"


@pytest.mark.parametrize("file", ["config.json", "tokenizer.json", "model.safetensors"])
def test_a_missing_file_is_named(run, tokenizer, tmp_path, file):
    write_random_gpt2(tmp_path)
    (tmp_path / file).unlink()
    assert f"no {file}" in run("gpt2", "--weights", ".", succeeds=False)


def test_a_damaged_config_is_named(run, tmp_path):
    (tmp_path / "config.json").write_text("<html>")
    assert "config.json of . is not JSON" in run("gpt2", "--weights", ".", succeeds=False)


def test_another_network_is_refused(run, tmp_path):
    write_random_gpt2(tmp_path, activation_function="relu")
    assert "activation_function='gelu_new', but . has 'relu'" in run("gpt2", "--weights", ".", succeeds=False)


def test_a_failed_download_names_the_model(imported, monkeypatch):
    def unreachable(*_):
        raise ConnectionError("No route.")

    monkeypatch.setattr(imported("published"), "hf_hub_download", unreachable)
    with pytest.raises(OSError, match=r"some/model is not a folder.*could not be downloaded. No route"):
        imported("gpt2").pretrained("some/model")
