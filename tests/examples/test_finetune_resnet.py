import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import minidl

hub = pytest.importorskip("huggingface_hub")
Image = pytest.importorskip("PIL.Image")
runner = pytest.importorskip("edges.onnx_runner")

BLOCKS = [(f"layer{stage}.{index}", 32 << stage, stage > 1 and index == 0) for stage in range(1, 5) for index in (0, 1)]
DARK_TOP = np.repeat([40, 200], 48 * 24).reshape(48, 48).astype(np.uint8)


@pytest.fixture
def example(imported):
    return imported("finetune_resnet")


@pytest.fixture(scope="module")
def random_weights(tmp_path_factory):
    """A folder with a file of timm's names and shapes."""
    rng, folder = np.random.default_rng(0), tmp_path_factory.mktemp("weights")
    tensors = {"fc.weight": rng.normal(0, 0.02, (1000, 512)), "fc.bias": rng.normal(size=1000)}

    def add(conv, norm, filters, channels, size):
        tensors[f"{conv}.weight"] = rng.normal(0, channels**-0.5 / size, (filters, channels, size, size))
        tensors.update({f"{norm}.{part}": rng.uniform(0.8, 1.2, filters) for part in ("weight", "running_var")})
        tensors.update({f"{norm}.{part}": rng.normal(0, 0.1, filters) for part in ("bias", "running_mean")})

    add("conv1", "bn1", 64, 3, 7)
    for name, filters, halves in BLOCKS:
        add(f"{name}.conv1", f"{name}.bn1", filters, filters // 2 if halves else filters, 3)
        add(f"{name}.conv2", f"{name}.bn2", filters, filters, 3)
        if halves:
            add(f"{name}.downsample.0", f"{name}.downsample.1", filters, filters // 2, 1)
    save_file({name: tensor.astype(np.float32) for name, tensor in tensors.items()}, folder / "model.safetensors")
    return folder


@pytest.fixture(scope="module")
def real_weights(downloaded):
    return downloaded("timm/resnet18.a1_in1k", "model.safetensors")


def pytorch_logits(folder, pixels):
    import torch

    f, w = torch.nn.functional, {name: torch.tensor(a) for name, a in load_file(folder / "model.safetensors").items()}

    def conv(x, name, norm, stride, padding):
        x = f.conv2d(x, w[f"{name}.weight"], stride=stride, padding=padding)
        return f.batch_norm(x, *(w[f"{norm}.{part}"] for part in ("running_mean", "running_var", "weight", "bias")))

    x = (torch.tensor(pixels) / 255 - torch.tensor([0.485, 0.456, 0.406])) / torch.tensor([0.229, 0.224, 0.225])
    x = f.max_pool2d(conv(x.permute(0, 3, 1, 2), "conv1", "bn1", 2, 3).relu(), 3, 2, 1)
    for name, _, halves in BLOCKS:
        inner = conv(x, f"{name}.conv1", f"{name}.bn1", 2 if halves else 1, 1).relu()
        shortcut = conv(x, f"{name}.downsample.0", f"{name}.downsample.1", 2, 0) if halves else x
        x = (conv(inner, f"{name}.conv2", f"{name}.bn2", 1, 1) + shortcut).relu()
    return f.linear(x.mean(dim=(2, 3)), w["fc.weight"], w["fc.bias"]).numpy()


@pytest.mark.parametrize("weights", ["random_weights", pytest.param("real_weights", marks=pytest.mark.slow)])
def test_logits_are_pytorchs_at_two_sizes(example, weights, backend, request):
    pytest.importorskip("torch")
    folder, model = request.getfixturevalue(weights), example.resnet18()
    model.set_weights(example.read_weights(str(folder)))
    coarse = np.random.default_rng(0).integers(256, size=(2, 12, 12, 3), dtype=np.uint8)
    for size in [(224, 224), (131, 97)]:
        pixels = np.stack([Image.fromarray(each).resize(size) for each in coarse])
        expected = pytorch_logits(folder, pixels)
        difference = np.abs(model.predict(pixels) - expected).max()
        print(f"{weights}, {backend}, {size}: largest difference {difference:.1e}")
        assert expected.std() > 0.5 and difference < 1e-4


def write_every_kind(folder, grey):
    """One picture in each of the forms that people have pictures in."""
    (folder / "more").mkdir(parents=True)
    picture, turned = Image.fromarray(grey), Image.Exif()
    turned[0x0112], turned[0x0131] = 6, "software"
    picture.save(folder / "grey.png")
    picture.convert("RGB").resize((400, 300)).save(folder / "LARGE.JPG")
    picture.convert("CMYK").save(folder / "print.jpeg")
    picture.convert("RGB").convert("P", palette=Image.Palette.ADAPTIVE).save(folder / "palette.gif")
    picture.convert("RGB").save(folder / "more" / "nested.webp")
    picture.rotate(90).save(folder / "phone.jpg", exif=turned)
    Image.fromarray(grey.astype(np.uint16) * 257).save(folder / "deep.png")
    Image.fromarray(grey.astype(np.uint16) * 257).save(folder / "deep.tif")
    Image.fromarray(grey.astype(np.float32) / 255).save(folder / "fractions.tif")
    Image.fromarray(grey.astype(np.float32)).save(folder / "floats.tif")
    Image.fromarray(grey.astype(np.int32)).save(folder / "integers.tif")
    picture.convert("RGB").convert("LAB").save(folder / "lab.tif")
    picture.save(folder / "modern.avif")
    picture.save(folder / "no ending", "PNG")
    picture.save(folder / "download.php", "JPEG")
    picture.rotate(90).save(folder / "cut short.jpg", exif=turned.tobytes()[:28])
    Image.fromarray(np.dstack([0 * grey] * 3 + [255 - grey])).save(folder / "ink on nothing.png")
    return sorted(path for path in folder.rglob("*") if path.is_file())


def test_every_kind_of_picture_reads_alike(example, tmp_path):
    for path in write_every_kind(tmp_path, DARK_TOP):
        pixels = example.read_picture(path, 48)
        assert (pixels.shape, pixels.dtype) == ((48, 48, 3), np.uint8)
        assert np.abs(pixels - DARK_TOP[..., None].astype(int)).mean() < 3, path


@pytest.mark.parametrize(
    ("dark", "light", "dtype", "expected"),
    [(800, 4000, np.uint16, 51), (2e8, 1e9, np.int32, 51), (1e-4, 5e-4, np.float32, 51), (-1000, 900, np.int32, 0)],
)
def test_on_an_unusual_scale_the_brightest_pixel_is_white(example, tmp_path, dark, light, dtype, expected):
    Image.fromarray(np.where(DARK_TOP < 100, dark, light).astype(dtype)).save(tmp_path / "scan.tif")
    assert np.unique(example.read_picture(tmp_path / "scan.tif", 48)).tolist() == [expected, 255]


def write_classes(root, *folders):
    for folder in folders:
        (root / folder).mkdir(parents=True)
        for name in ("a.png", "b.png"):
            Image.fromarray(DARK_TOP).save(root / folder / name)


def test_linked_folders_count_once_however_they_loop(example, tmp_path):
    write_classes(tmp_path, "data/cat", "elsewhere/cats", "elsewhere/dogs")
    links = {"data/cat/more": "elsewhere/cats", "data/dog": "elsewhere/dogs"}
    links |= {"data/cat/again": "elsewhere/cats", "elsewhere/cats/back": "data/cat", "data/cat/up": "data"}
    for link, target in links.items():
        (tmp_path / link).symlink_to(tmp_path / target)
    found = example.find_pictures(tmp_path / "data")
    assert {name: len(paths) for name, paths in found.items()} == {"cat": 4, "dog": 2}


@pytest.mark.parametrize(
    ("folders", "trained", "scored"),
    [
        ("train/cat train/dog val/cat val/dog", {"cat": 2, "dog": 2}, ["val"]),
        ("Training_set/cat Training_set/dog Test/dog valid/cat", {"cat": 2, "dog": 2}, ["Test", "valid"]),
        ("train/cat train/dog test/unlabelled", {"cat": 1, "dog": 1}, ["the held-out fifth"]),
        ("train/cat train/dog", {"cat": 1, "dog": 1}, ["the held-out fifth"]),
        ("bus train/steam train/diesel", {"bus": 1, "train": 3}, ["the held-out fifth"]),
    ],
)
def test_a_folder_that_is_already_split_stays_so(example, tmp_path, folders, trained, scored):
    write_classes(tmp_path, *folders.split())
    training, others = example.split(tmp_path, seed=0)
    assert {name: len(paths) for name, paths in training.items()} == trained
    assert [Path(name).name for name in others] == scored


@pytest.mark.parametrize(
    ("folders", "message"),
    [("train/cat train/dog val/cat val/dgo", r"has the classes \['dgo'\]"), ("train val", "train needs 2 or more")],
)
def test_parts_that_do_not_match_are_refused(example, tmp_path, folders, message):
    write_classes(tmp_path, *folders.split())
    with pytest.raises(SystemExit, match=message):
        example.split(tmp_path, seed=0)


@pytest.fixture
def finetune(run, tmp_path, random_weights, monkeypatch):
    """Runs the example, with two classes in `pictures` among files that are none."""
    monkeypatch.setattr(hub.constants, "HF_HUB_OFFLINE", True)
    write_every_kind(tmp_path / "pictures/dark top", DARK_TOP)
    write_every_kind(tmp_path / "pictures/été", np.full_like(DARK_TOP, 220))
    for stray in ["list.txt", "été/Thumbs.db", "été/._grey.png", ".ipynb_checkpoints/a.png", "__MACOSX/été/a.png"]:
        (tmp_path / "pictures" / stray).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "pictures" / stray).write_text("no picture")

    def run_example(folder, *flags, succeeds=True):
        return run("finetune_resnet", folder, "--weights", random_weights, "--size", "32", *flags, succeeds=succeeds)

    return run_example


def test_learns_a_folder_and_saves_files_that_agree(example, finetune, tmp_path):
    output = finetune("pictures", "--save", "mine.safetensors")
    assert "26 pictures of 2 classes" in output and "fifth: 8 / 8" in output and "Thumbs.db" in output
    names = json.loads((tmp_path / "mine.classes.json").read_text())
    assert names == json.loads(runner.metadata(tmp_path / "mine.onnx")["classes"]) == ["dark top", "été"]
    model = minidl.load(tmp_path / "mine.safetensors")
    for size in (35, 32):
        pixels = np.stack([example.read_picture(tmp_path / "pictures" / name / "phone.jpg", size) for name in names])
        exported = runner.run(tmp_path / "mine.onnx", pixels.astype(np.float32))
        np.testing.assert_allclose(exported, model.predict(pixels), atol=1e-4)
    assert exported.argmax(axis=1).tolist() == [0, 1]


def test_trains_on_one_part_and_scores_on_the_other(finetune, tmp_path):
    shutil.copytree(tmp_path / "pictures", tmp_path / "data/train")
    shutil.copytree(tmp_path / "pictures/été/more", tmp_path / "data/val/été")
    write_classes(tmp_path, "data/val/été/mislabelled")
    output = finetune("data")
    assert "34 pictures of 2 classes: dark top, été" in output and "val: 1 / 3" in output


def test_a_damaged_picture_is_named(finetune, tmp_path):
    picture = tmp_path / "pictures/été/LARGE.JPG"
    picture.write_bytes(picture.read_bytes()[:1000])
    assert "LARGE.JPG is damaged" in finetune("pictures", succeeds=False)
    assert not list(tmp_path.glob("finetuned*"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["pictures/été"], "2 or more subfolders"),
        (["nowhere"], "is not a folder"),
        (["pictures", "--weights", "pictures"], "a folder with the model.safetensors"),
        (["pictures", "--weights", "timm/not-cached"], "a folder with the model.safetensors"),
        (["pictures", "--save", "mine.onnx"], "ends in .safetensors"),
    ],
)
def test_a_mistake_names_its_fix(finetune, arguments, message):
    assert message in finetune(*arguments, succeeds=False)
