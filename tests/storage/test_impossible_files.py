"""Files whose checksums hold, but which no version could have written."""

import io
import zipfile
from pathlib import Path

import numpy as np
import pytest

import jaxreg

SAVED = Path(__file__).parents[1] / "saved"
FILES = [path for path in sorted(SAVED.glob("v[14]/*.npz")) if "custom" not in path.name]


def members(path):
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def assert_refused(parts, folder, message="damaged"):
    with zipfile.ZipFile(folder / "file.npz", "w") as archive:
        for name, content in parts.items():
            archive.writestr(name, content)
    with pytest.raises(ValueError, match=message):
        jaxreg.load(folder / "file.npz")


def npy(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


@pytest.mark.parametrize("path", FILES, ids=lambda path: f"{path.parent.name} {path.stem}")
def test_any_array_of_another_shape_or_of_text_is_refused(path, tmp_path):
    parts = members(path)
    for name in (name for name in parts if name.endswith(".npy")):
        array = np.load(io.BytesIO(parts[name]))
        assert_refused(parts | {name: npy(np.ones((7, 1, 7, 1), array.dtype))}, tmp_path)
        if array.dtype.kind == "f" and "classes" not in name:
            assert_refused(parts | {name: npy(array.astype(str))}, tmp_path)


def test_a_header_cannot_ask_for_more_than_the_file_holds(tmp_path):
    header = {"descr": "<f8", "fortran_order": False, "shape": (10**12,)}
    np.lib.format.write_array_header_1_0(file := io.BytesIO(), header)
    parts = members(SAVED / "v3" / "fit.npz") | {"coef.npy": file.getvalue()}
    assert_refused(parts, tmp_path, "coef.npy is too short")


@pytest.mark.parametrize(
    "old, new, message",
    [
        (b'"logistic"', b'"zzz"', "'zzz' is unknown"),
        (b'"logistic"', b'"linear"', "2 classes, for the linear family"),
        (b'["x"]', b'["x", "y"]', "too many or too few names"),
        (b'"has_target_axis": false', b'"has_target_axis": true', "axis of targets"),
        (
            b'"intercept": {"scalar": ["<f8", -1.7739654998588597]}',
            b'"intercept": null',
            "intercept",
        ),
        (b"-1.7739654998588597", b"null", "an empty value"),
        (b"-1.7739654998588597", b'{"float": "nan"}', "has no intercept"),
        (b'"lam": 1.0', b'"lam": -1.0', "lam is negative"),
    ],
)
def test_a_manifest_that_contradicts_itself_is_refused(old, new, message, tmp_path):
    parts = members(SAVED / "v3" / "fit.npz")
    assert old in parts["jaxreg.json"]
    parts["jaxreg.json"] = parts["jaxreg.json"].replace(old, new)
    assert_refused(parts, tmp_path, message)
