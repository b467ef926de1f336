"""The manual's recipe, which needs published weights."""

import re
from pathlib import Path

import numpy as np
import pytest

pytestmark = pytest.mark.slow
PAGE = (Path(__file__).parents[2] / "docs/language-models.md").read_text(encoding="utf-8")
BUILDING, USING = re.findall(r"^```\{ \.python \}\n(.*?)^```", PAGE, re.MULTILINE | re.DOTALL)


@pytest.fixture
def recipe(downloaded):
    downloaded("sentence-transformers/all-MiniLM-L6-v2", "tokenizer.json", "model.safetensors")
    variables = {}
    exec(BUILDING, variables)
    return variables


def test_like_sentences_have_like_vectors(recipe, backend, capsys):
    pytest.importorskip("tokenizers", minversion="1")  # transformers holds it below that
    exec(USING, recipe)
    assert recipe["vectors"].shape == (3, 384)
    recipe["encoder"].summary()
    assert capsys.readouterr().out.endswith("\ncompiled\n") == (backend == "numba")


def test_padded_batches_give_the_embeddings_of_transformers(recipe, backend):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    sentences = ["", "Hello", *PAGE.split("\n\n")[:6]]
    tokenizer = transformers.AutoTokenizer.from_pretrained(recipe["NAME"])
    batch = tokenizer(sentences, padding=True, truncation=True, max_length=128, return_tensors="pt")
    with torch.no_grad():
        steps = transformers.AutoModel.from_pretrained(recipe["NAME"])(**batch).last_hidden_state
    real = batch["attention_mask"][..., None]
    difference = abs(
        recipe["encoder"].predict(batch["input_ids"].numpy()) - np.asarray((steps * real).sum(1) / real.sum(1))
    )
    print(f"{tuple(real.shape[:2])}: embeddings differ by at most {difference.max():.1e}")
    assert difference.max() < 1e-5
