import io

import numpy as np
import pytest

import minidl
from minidl.data import load_mnist_sample, read_digit

Image = pytest.importorskip("PIL.Image")
ImageDraw = pytest.importorskip("PIL.ImageDraw")

from photos import WAYS, photograph  # noqa: E402


@pytest.fixture(scope="module")
def sample():
    return load_mnist_sample()


@pytest.fixture(scope="module")
def model(sample):
    layers = [minidl.Flatten(), minidl.Dense(128), minidl.ReLU(), minidl.Dense(10), minidl.Softmax()]
    model = minidl.Sequential(layers, seed=0)
    model.fit(*sample[0], loss=minidl.CrossEntropy(), optimizer=minidl.Adam(3e-3), epochs=12, verbose=False)
    return model


@pytest.fixture
def five(sample):
    return sample[0][0][0]


@pytest.fixture
def read(tmp_path):
    def read(picture, name="digit.png"):
        if isinstance(picture, bytes):
            (tmp_path / name).write_bytes(picture)
        else:
            picture.save(tmp_path / name)
        return read_digit(tmp_path / name)

    return read


def scan(digit):
    """Black ink on white paper, as uint8."""
    return np.pad(255 - (255 * digit[..., 0]).astype(np.uint8).repeat(5, 0).repeat(5, 1), 30, "edge")


def assert_looks_like(result, digit, likeness=0.9):
    assert (result.shape, result.dtype) == ((28, 28, 1), np.float32)
    assert result.min() == 0 and 0.9 < result.max() <= 1
    assert np.corrcoef(result.ravel(), digit.ravel())[0, 1] > likeness


@pytest.mark.parametrize("way", WAYS)
def test_photos_read_like_the_originals(sample, read, way):
    rng = np.random.default_rng(0)
    for digit in sample[0][0][:3]:
        assert_looks_like(read(photograph(digit, WAYS[way], rng)), digit, likeness=0.7)


@pytest.mark.slow
@pytest.mark.parametrize("way", WAYS)
def test_photos_are_recognised_within_three_points_of_the_originals(sample, model, read, way):
    x, y = (array[::10] for array in sample[1])
    rng = np.random.default_rng(0)
    photos = np.array([read(photograph(digit, WAYS[way], rng)) for digit in x])
    before, after = ((model.predict(images).argmax(axis=1) == y).sum() for images in (x, photos))
    print(f"{way}: {after} of {len(y)} right, against {before} originals")
    assert after >= before - 0.03 * len(y)


def test_the_digit_fits_20_pixels_and_is_centred_by_mass(five, read):
    result = read(photograph(five, WAYS["combined"], np.random.default_rng(0)))[..., 0]
    assert max(np.ptp(places) + 1 for places in result.nonzero()) == 20
    assert np.average(np.argwhere(result), axis=0, weights=result[result > 0]) == pytest.approx(14, abs=0.5)


@pytest.mark.parametrize("inverted", [False, True])
@pytest.mark.parametrize(
    "kind", ["1.png", "L.bmp", "P.png", "P.gif", "LA.png", "RGBA.webp", "RGB.ppm", "CMYK.jpg", "I;16.png", "F.tif"]
)
def test_every_kind_of_file_gives_the_same_digit(five, read, kind, inverted):
    pixels, mode = 255 - scan(five) if inverted else scan(five), kind.split(".")[0]
    if mode == "I;16":
        picture = Image.fromarray(pixels.astype(np.uint16) * 257)
    else:
        picture = Image.fromarray(pixels).convert(mode, dither=Image.Dither.NONE)
    assert_looks_like(read(picture, kind), five)


@pytest.mark.parametrize("colour", ["black", "white", "red"])
def test_ink_of_any_colour_on_a_transparent_background(five, read, colour):
    picture = Image.new("RGB", scan(five).shape, colour)
    picture.putalpha(Image.fromarray(255 - scan(five)))
    assert_looks_like(read(picture), five)


def test_a_sheet_with_transparent_margins(five, read):
    picture = Image.new("RGBA", (300, 260))
    picture.paste(Image.fromarray(scan(five)), (20, 30))
    assert_looks_like(read(picture), five)


BROKEN_DIGITS = {  # strokes on a grid of 28
    "3": [[(8, 3), (18, 3), (18, 8)], [(12, 13), (18, 13)], [(18, 19), (18, 24), (8, 24)]],
    "4": [[(6, 3), (6, 9)], [(6, 15), (13, 15)], [(20, 3), (20, 24)]],
    "5": [[(15, 3), (22, 3)], [(8, 5), (8, 12), (16, 14), (16, 22), (7, 24)]],
    "7 at the edge": [[(4, 0), (20, 0)], [(19, 6), (11, 20)]],
    "dashed 1": [[(14, top), (14, top + 2)] for top in (2, 9, 16, 23)],
}


@pytest.mark.parametrize(("paper", "pen"), [(0, 255), (255, 0)])
@pytest.mark.parametrize(("side", "width"), [(28, 1), (28, 2), (32, 3), (64, 3), (280, 4), (280, 18)])
@pytest.mark.parametrize("name", BROKEN_DIGITS)
def test_strokes_with_gaps_between_them_are_all_kept(read, name, side, width, paper, pen):
    picture = Image.new("L", (side, side), paper)
    for stroke in BROKEN_DIGITS[name]:
        ImageDraw.Draw(picture).line([(x * side / 28, y * side / 28) for x, y in stroke], pen, width)
    drawn, found = np.argwhere(np.asarray(picture) == pen), np.argwhere(read(picture)[..., 0] > 0.3)
    # Measured across the longer side, each drawn pixel has ink near it in the result.
    drawn, found = ((marks - marks.mean(axis=0)) * 19 / np.ptp(marks, axis=0).max() for marks in (drawn, found))
    assert np.linalg.norm(drawn[:, None] - found, axis=2).min(axis=1).max() < 2.5


def test_a_lab_tiff(five, read):
    lightness = Image.fromarray(scan(five))
    neutral = Image.new("L", lightness.size, 128)
    assert_looks_like(read(Image.merge("LAB", [lightness, neutral, neutral]), "lab.tif"), five)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP"])
def test_exif_that_is_cut_short_counts_as_far_as_it_goes(five, read, kind):
    exif = Image.Exif()
    exif[274], exif[305] = 3, "the name of a camera's software"  # upside down
    whole = exif.tobytes()
    for length in range(7, len(whole), 3):
        has_orientation, file = length >= 28, io.BytesIO()
        Image.fromarray(scan(five)).reduce(2).rotate(180 * has_orientation).save(file, kind, exif=whole[:length])
        assert_looks_like(read(file.getvalue()), five)


@pytest.mark.slow
def test_a_full_size_phone_photo(five, read):
    photo = photograph(five, WAYS["combined"], np.random.default_rng(0), size=(4000, 3000))
    assert_looks_like(read(photo), five, likeness=0.8)


def test_a_photo_that_is_shrunk_first(five, read):
    assert_looks_like(read(Image.fromarray(scan(five)).resize((1400, 1400)), "large.jpg"), five)


def test_mnist_digits_are_left_as_they_are(sample, read):
    for digit in sample[0][0][:50]:
        pixels = (255 * digit[..., 0]).round().astype(np.uint8)
        np.testing.assert_array_equal(read(Image.fromarray(pixels)), digit, strict=True)


def test_a_small_picture_in_another_style_is_prepared(five, read):
    pixels = (255 * five[..., 0]).astype(np.uint8)
    assert_looks_like(read(Image.fromarray(255 - pixels)), five)
    assert_looks_like(read(Image.fromarray(np.roll(pixels, 3, axis=1))), five)


@pytest.mark.parametrize("size", [(1, 1), (28, 28), (300, 200), (1, 900)])
@pytest.mark.parametrize("colour", ["white", "black", (0, 0, 0, 0)])
def test_a_blank_picture_is_refused(read, size, colour):
    with pytest.raises(ValueError, match="looks blank"):
        read(Image.new("RGBA", size, colour))


@pytest.mark.parametrize(
    "faults",
    [
        {"grey paper"},
        {"shadow"},
        {"shadow", "grey paper"},
        {"desk"},
        {"desk", "shadow"},
        {"ruled"},
        {"ruled", "squared"},
    ],
)
@pytest.mark.parametrize("photos", [2, pytest.param(20, marks=pytest.mark.slow)])
def test_a_photo_of_bare_paper_is_refused(read, faults, photos):
    rng = np.random.default_rng(0)
    for _ in range(photos):
        with pytest.raises(ValueError, match="looks blank"):
            read(photograph(np.zeros((28, 28, 1)), faults, rng))


@pytest.mark.parametrize("spread", [5, 20, 60])
def test_pure_grain_is_refused(read, spread):
    grain = np.random.default_rng(0).normal(128, spread, (300, 400)).clip(0, 255)
    with pytest.raises(ValueError, match="looks blank"):
        read(Image.fromarray(grain.astype(np.uint8)))


@pytest.mark.parametrize("content", [b"", b"<html></html>", b"%!PS-Adobe-3.0 EPSF-3.0"])
def test_other_files_are_refused(read, content):
    with pytest.raises(ValueError, match=r"digit\.png is not a picture"):
        read(content)


@pytest.mark.parametrize("way", ["grey paper", "transparent"])
def test_half_a_picture_is_refused(five, read, way):
    content = photograph(five, WAYS[way], np.random.default_rng(0))
    with pytest.raises(ValueError, match="damaged"):
        read(content[: len(content) // 2])


def test_pixels_that_are_not_numbers_are_refused(five, read):
    with pytest.raises(ValueError, match="NaN or infinite"):
        read(Image.fromarray(np.where(scan(five) > 0, np.float32(1), np.nan)), "holes.tif")


def test_a_picture_that_declares_too_many_pixels_is_refused(read):
    with pytest.raises(ValueError, match="exceeds limit"):
        read(b"P5 50000 50000 255 ")
