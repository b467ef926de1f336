import bz2
import gzip
import io
import lzma
import struct
import zipfile

import numpy as np
import pytest
from fixtures.memory import traced
from fixtures.sampling import examples
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from minidl.data import read_idx, write_idx

idx_arrays = arrays(st.sampled_from(["u1", "i1", "i2", ">i2", "i4", "f4", "f8"]), array_shapes(min_dims=0, min_side=0))
VALUES = np.arange(24, dtype=np.uint8).reshape(2, 3, 4)
CLEAN = struct.pack(">4I", 0x0803, 2, 3, 4) + VALUES.tobytes()
ZIPPED = gzip.compress(CLEAN, mtime=0)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "values.idx"


def read_or_refuse(path, content):
    """Return the array or the refusal, having checked that neither took much memory."""
    path.write_bytes(content)
    try:
        with traced() as memory:
            return read_idx(path)
    except ValueError as error:
        assert path.name in str(error)
        return error
    finally:
        assert memory.peak < 4_000_000


def test_the_bytes_are_those_of_the_format(path):
    write_idx(path, np.array([[1, -2, 258]], np.int16))
    assert path.read_bytes() == bytes.fromhex("00000b02 00000001 00000003 0001 fffe 0102")


@given(array=idx_arrays, name=st.sampled_from(["a.idx", "a.gz", "a.bz2", "a.XZ"]))
def test_arrays_round_trip(tmp_path, array, name):
    write_idx(tmp_path / name, array.T)
    result = read_idx(tmp_path / name)
    np.testing.assert_array_equal(result, array.T.astype(array.dtype.name), strict=True)
    assert result.flags.writeable
    assert (tmp_path / name).read_bytes().startswith(b"\x1f\x8b") == (name == "a.gz")


@pytest.mark.parametrize(("values", "dtype"), [([0, 255], "u1"), ([-1, 5], "i1"), ([-1, 70_000], "i4")])
def test_int64_is_stored_in_a_type_that_holds_it(path, values, dtype):
    write_idx(path, values)
    np.testing.assert_array_equal(read_idx(path), np.array(values, dtype), strict=True)


@pytest.mark.parametrize("values", [[2**31], np.array([2**64 - 1], np.uint64), ["a"], [1j]])
def test_values_that_idx_cannot_hold_leave_the_file_alone(path, values):
    path.write_bytes(CLEAN)
    with pytest.raises(ValueError, match="IDX holds"):
        write_idx(path, values)
    assert path.read_bytes() == CLEAN


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b"\xef\xbb\xbf\n<!DOCTYPE html><html>", "web page"),
        (b"7z\xbc\xaf", "not an IDX file"),
        (CLEAN + b"\0", "has more"),
        (struct.pack(">2I", 0x0801, 200_000_000), "cut short"),
        (gzip.compress(struct.pack(">2I", 0x0801, 200_000_000)), "cut short"),
        (struct.pack(">4I", 0x0803, 2**32 - 1, 28, 28), "limit"),
        (struct.pack(">4I", 0x0803, 0, 2**32 - 1, 2**32 - 1), "limit"),
        (ZIPPED + gzip.compress(bytes(2**20)) * 2000, "has more"),
    ],
    ids=["empty", "page", "7z", "long", "lying", "lying gzip", "huge", "huge but empty", "gzip bomb"],
)
def test_refusals_name_the_cause(path, content, cause):
    assert cause in str(read_or_refuse(path, content)).removeprefix(str(path))


def zip_of(*names):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        for name in names:
            archive.writestr(name, CLEAN)
    return file.getvalue()


@pytest.mark.parametrize(
    "content",
    [lzma.compress(CLEAN, preset=0), bz2.compress(CLEAN, 1), zip_of("values"), zip_of("a/", "a/b", "__MACOSX/._b")],
    ids=["xz", "bzip2", "zip", "zip from a Mac"],
)
def test_other_packings_are_read_when_whole_and_refused_when_not(path, content):
    np.testing.assert_array_equal(read_or_refuse(path, content), VALUES, strict=True)
    for length in range(len(content)):
        assert isinstance(read_or_refuse(path, content[:length]), ValueError)


def test_a_zip_of_several_files_is_refused(path):
    assert "Unpack it first" in str(read_or_refuse(path, zip_of("images", "labels")))


def test_the_size_limit_can_be_chosen(path):
    path.write_bytes(CLEAN)
    assert read_idx(path, max_bytes=24).size == 24
    with pytest.raises(ValueError, match="limit of 23 bytes"):
        read_idx(path, max_bytes=23)


@given(array=idx_arrays, zipped=st.booleans(), data=st.data())
def test_a_truncated_file_is_refused(tmp_path, array, zipped, data):
    path = tmp_path / ("a.gz" if zipped else "a.idx")
    write_idx(path, array)
    content = path.read_bytes()
    assert isinstance(read_or_refuse(path, content[: data.draw(st.integers(0, len(content) - 1))]), ValueError)


@examples(400)
@given(zipped=st.booleans(), data=st.data())
def test_a_mutated_file_gives_the_right_data_or_a_refusal(path, zipped, data):
    content = bytearray(ZIPPED if zipped else CLEAN)
    changes = st.dictionaries(st.integers(0, len(content) - 1), st.integers(0, 255), min_size=1, max_size=3)
    for place, byte in data.draw(changes).items():
        content[place] = byte
    result = read_or_refuse(path, content)
    if isinstance(result, ValueError):
        assert zipped or content[:16] != CLEAN[:16]
    elif zipped:
        np.testing.assert_array_equal(result, VALUES, strict=True)
    else:  # plain IDX has no checksum, so the right data is whatever the file now says
        write_idx(path, result)
        assert path.read_bytes() == content
