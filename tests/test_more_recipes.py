"""The models of `docs/more-recipes.md` keep the promises of any other. `test_docs.py` sees that they learn."""

import pytest
from fixtures.promises import check_back_ends_agree, check_is_compiled, check_resumes
from test_docs import ROOT, blocks, run

import minidl as md

#: Each recipe's model, with eight rows to train it on.
RECIPES = {
    "tower": "orders(images[:8], digits[:8])",
    "encoder": "images[:8],",
    "solution": "times[:8],",
    "policy": "places[0, :8, None], (actions[0, :8], advantages[0, :8])",
    "network": "(marked[:8], edges[:8]), reached[:8]",
    "viewer": "x[:8], y[:8]",
    "critic": "x[:8], y[:8]",
}


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["numba"], indirect=True)
@pytest.mark.parametrize("name", RECIPES)
def test_is_compiled_and_resumes_and_agrees_with_numpy(name, backend, own_registry, tmp_path, capsys, monkeypatch):
    page, variables = ROOT / "docs/more-recipes.md", {"__name__": "page"}
    shared, *recipes = blocks(page)
    (recipe,) = [code for code in recipes if f"\n{name} = md.Sequential" in code]
    run(shared + recipe, page, variables)
    model, data = variables[name], eval(RECIPES[name], variables)
    model.optimizer = md.Adam()  # the recipe may have spent a schedule
    check_is_compiled(model, data, capsys)
    check_resumes(model, data, tmp_path / "model")
    check_back_ends_agree(model, data, monkeypatch)
