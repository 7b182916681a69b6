"""Saving and loading: results come back as they were, and bad files are refused by name."""

import dataclasses
import datetime as dt
import json
import os
import pickle
import zipfile
from decimal import Decimal
from fractions import Fraction
from functools import cache
from uuid import UUID
from zoneinfo import ZoneInfo

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import reference
from numpy.testing import assert_allclose, assert_array_equal

import jaxreg

X, Y = reference.make_data("linear", 30, 3, targets=2)
y = Y[:, 0]
HIGH = y > np.median(y)
FRAME = pd.DataFrame(X, columns=["a", "größe", "c/d"])
LAMS = [3.0, 1e-3, 1e3]


def gamma_loss(eta, y):
    return y * jnp.exp(-eta) + eta


GAMMA = jaxreg.Family(gamma_loss, mean=jnp.exp)
RESULTS = {
    "fit": lambda: jaxreg.fit(X, y),
    "fit with every option": lambda: jaxreg.fit(
        FRAME,
        np.where(HIGH, "yes", "no"),
        family="logistic",
        class_weight={"yes": np.float32(2)},
        penalty_factor={"a": 0.5},
        standardize=True,
    ),
    "fit in float32": lambda: jaxreg.fit(X.astype(np.float32), y),
    "fit of named targets": lambda: jaxreg.fit(X, pd.DataFrame(Y, columns=["u", "v"]), [1, 2]),
    "softmax fit": lambda: jaxreg.fit(X, np.arange(30) % 3, family="softmax"),
    "sweep": lambda: jaxreg.sweep(FRAME, y, LAMS),
    "factored sweep": lambda: jaxreg.sweep(X, Y, np.logspace(-2, 2, 500)),
    "cross-validation": lambda: jaxreg.cross_validate(
        FRAME, y, LAMS, cv=3, metric="r2", keep_predictions=True
    ),
    "leave-one-out without refit": lambda: jaxreg.cross_validate(X, Y, LAMS, cv="loo", refit=False),
    "descent": lambda: jaxreg.gradient_descent(X, y, [1.0, 2.0], steps=5),
    "tuning": lambda: jaxreg.tune_penalties(FRAME, y, ["near", "far", "near"], cv=3),
    "bootstrap": lambda: jaxreg.bootstrap(FRAME, y, 1.0, draws=4, groups=np.arange(30) // 2),
    "standard errors": lambda: jaxreg.standard_errors(result_of("fit"), X, y),
    "permutation test": lambda: jaxreg.permutation_test(X, y, LAMS, cv=3, permutations=2),
}
every_result = pytest.mark.parametrize("kind", RESULTS)
pytestmark = pytest.mark.filterwarnings("ignore:The best λ.* is on the edge")


@cache
def result_of(kind):
    return RESULTS[kind]()


@pytest.fixture
def path(tmp_path):
    return tmp_path / "result.npz"


@pytest.fixture
def saved(path):
    jaxreg.save(result_of("fit"), path)
    return path


def round_trip(result, path, **options):
    jaxreg.save(result, path)
    return jaxreg.load(path, **options)


def assert_identical(found, expected):
    """Equal in type, shape and every bit, all the way down."""
    assert type(found) is type(expected)
    if dataclasses.is_dataclass(expected):
        for field in dataclasses.fields(expected):
            assert_identical(getattr(found, field.name), getattr(expected, field.name))
    elif isinstance(expected, np.ndarray | jax.Array):
        assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
        if expected.dtype.hasobject:
            assert_identical(found.tolist(), expected.tolist())
        else:
            assert np.asarray(found).tobytes() == np.asarray(expected).tobytes()
    elif isinstance(expected, list | tuple):
        for pair in zip(found, expected, strict=True):
            assert_identical(*pair)
    else:
        assert repr(found) == repr(expected)


def rewrite(path, **members):
    """Replace some members of a saved file, with valid checksums. None drops a member."""
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()} | members
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in members.items():
            if content is not None:
                archive.writestr(name, content)


def edit_manifest(path, **changes):
    manifest = json.loads(zipfile.Path(path, "jaxreg.json").read_bytes())
    rewrite(path, **{"jaxreg.json": json.dumps(manifest | changes)})


@every_result
def test_a_loaded_result_is_identical(kind, path):
    result = result_of(kind)
    loaded = round_trip(result, path)
    assert_identical(loaded, result)
    assert repr(loaded) == repr(result)
    if hasattr(result, "predict"):
        assert_array_equal(loaded.predict(FRAME), result.predict(FRAME))


@every_result
def test_a_result_pickles(kind):
    assert_identical(pickle.loads(pickle.dumps(result_of(kind))), result_of(kind))


@every_result
def test_the_file_is_plain_npz_and_strict_json(kind, path):
    jaxreg.save(result_of(kind), path)
    with np.load(path, allow_pickle=False) as file:
        members = dict(file)
    manifest = json.loads(members.pop("jaxreg.json"), parse_constant=pytest.fail)
    assert (manifest["format"], manifest["version"]) == ("jaxreg", 5)
    assert members and all(type(array) is np.ndarray for array in members.values())


def test_a_factored_sweep_stays_factored_even_after_its_coefficients_were_read(path):
    sweep = jaxreg.sweep(X, Y, np.logspace(-2, 2, 500))
    coef = sweep.coef
    assert_array_equal(round_trip(sweep, path).coef, coef)
    with np.load(path) as file:
        assert sum(file[name].size for name in file if name.startswith("coef")) < coef.size / 50


def test_a_descent_in_float64_is_not_rounded_on_loading(path):
    with jax.enable_x64(True):
        descent = jaxreg.gradient_descent(X, y, 1.0, steps=5)
    assert descent.theta.dtype == np.float64
    assert_identical(round_trip(descent, path), descent)


OSLO = ZoneInfo("Europe/Oslo")
LABELS = [
    ["1", "nan"],
    ["", 'a "b"\n\\ ☃ \udc80'],
    [False, True],
    [-(2**70), 2**70],
    [0.1, 2.0],
    [b"\x80", b"\xffa"],
    [Decimal("0.10"), Decimal("1E+3")],
    [Fraction(1, 3), Fraction(2)],
    [UUID(int=1), UUID(int=2)],
    [dt.date(1, 1, 1), dt.date(2024, 2, 29)],
    [dt.time(1, 2), dt.time(23, 59, 59, 999999)],
    [dt.datetime(2024, 1, 1), dt.datetime(2024, 1, 1, 0, 0, 0, 1)],
    [dt.datetime(2024, 1, 1, tzinfo=dt.UTC), dt.datetime(2024, 10, 27, 2, 30, tzinfo=OSLO, fold=1)],
    [dt.timedelta(-1, 5), dt.timedelta(microseconds=1)],
    [pd.Timestamp("2024-01-01").as_unit("s"), pd.Timestamp("2024-01-01 00:00:00.000000001")],
    [pd.Timestamp("2024-01-01", tz="UTC"), pd.Timestamp("2024-07-01", tz=OSLO)],
    [pd.Timedelta(1), pd.Timedelta("3 days")],
    [pd.Period("2024Q1"), pd.Period("2024Q2")],
    [pd.Interval(-np.inf, 0.5), pd.Interval(0.5, np.inf, "left")],
    [np.datetime64("2024-01-01"), np.datetime64("2024-01-02")],
    [np.int8(1), np.int8(2)],
    [np.float32(0.1), np.float32(2)],
    [np.str_("a"), np.str_("b")],
]


@pytest.mark.parametrize("labels", LABELS, ids=ascii)
def test_labels_of_any_ordinary_type_come_back_as_they_were(labels, path):
    y = np.array(labels, object)[HIGH.astype(int)]
    model = jaxreg.fit(X, y, family="logistic")
    assert_identical(round_trip(model, path).predict(X), model.predict(X))


@pytest.mark.parametrize(
    "names",
    [*LABELS, [("a", 1), ("a", (2.5, None))], [np.nan, np.inf], [pd.NA, pd.NaT], [1, "1"]],
    ids=ascii,
)
def test_column_names_of_any_ordinary_type_come_back_as_they_were(names, path):
    names = [*names, "last"]
    frame = pd.DataFrame(X, columns=pd.Index(names, object, tupleize_cols=False))
    assert_identical(round_trip(jaxreg.fit(frame, y), path).feature_names, names)


def test_a_loaded_fit_still_matches_columns_by_name_and_requires_its_offset(path):
    model = jaxreg.fit(FRAME, y, offset=Y[:, 1])
    loaded = round_trip(model, path)
    assert_allclose(loaded.predict(FRAME.iloc[:, ::-1], offset=1), model.predict(X, offset=1))
    with pytest.raises(ValueError, match="pass offset="):
        loaded.predict(FRAME)


def test_a_name_that_cannot_be_stored_is_refused_before_the_old_file_is_touched(saved):
    before, frame = saved.read_bytes(), pd.DataFrame(X, columns=["a", frozenset([1]), "c"])
    with pytest.raises(TypeError, match="frozenset, at setup/feature_names/1. Use text"):
        jaxreg.save(jaxreg.fit(frame, y), saved)
    assert saved.read_bytes() == before


def test_a_users_family_is_passed_again(path):
    model = jaxreg.fit(X, np.exp(y / 2), family=GAMMA)
    rewritten = jaxreg.Family(lambda eta, y: eta + y / jnp.exp(eta), mean=jnp.exp)
    loaded = round_trip(model, path, family=rewritten)
    assert loaded.family is rewritten
    assert_array_equal(loaded.predict(X), model.predict(X))
    for missing in (None, "poisson"):
        with pytest.raises(ValueError, match=r"Family of your own.*load\(path, family="):
            jaxreg.load(path, missing)
    with pytest.raises(TypeError, match="family must be the jaxreg.Family"):
        jaxreg.load(path, gamma_loss)
    for other in (jaxreg.Family(gamma_loss), jaxreg.Family(lambda eta, y: eta**2, jnp.exp)):
        with pytest.warns(UserWarning, match="another loss or mean"):
            jaxreg.load(path, other)


@pytest.mark.parametrize("kind", ["fit", "cross-validation", "standard errors"])
def test_a_built_in_family_cannot_be_swapped(kind, path):
    assert_identical(round_trip(result_of(kind), path, family="linear"), result_of(kind))
    for other in ("poisson", GAMMA):
        with pytest.raises(ValueError, match="fitted with family='linear'"):
            jaxreg.load(path, other)


def test_every_truncation_is_called_one(saved):
    content = saved.read_bytes()
    for size in range(len(content)):
        saved.write_bytes(content[:size])
        with pytest.raises(ValueError, match=r"result\.npz is .*truncated"):
            jaxreg.load(saved)


def test_a_changed_byte_is_refused_or_does_not_matter(saved):
    content, refused = saved.read_bytes(), 0
    for place, byte in enumerate(content):
        saved.write_bytes(content[:place] + bytes([byte ^ 1 << place % 8]) + content[place + 1 :])
        try:
            assert_identical(jaxreg.load(saved), result_of("fit"))
        except ValueError as error:
            assert "is truncated or damaged" in str(error) or "not a jaxreg file" in str(error)
            refused += 1
    assert refused > len(content) / 2


def test_damage_to_the_header_of_a_large_array_is_noticed(path):
    jaxreg.save(result_of("factored sweep"), path)
    content = path.read_bytes()
    assert b"(500, 2)" in content
    path.write_bytes(content.replace(b"(500, 2)", b"(100, 2)", 1))
    with pytest.raises(ValueError, match="fails its checksum"):
        jaxreg.load(path)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda path: path.write_text("a,b\n1,2\n"),
        lambda path: path.write_bytes(pickle.dumps(result_of("fit"))),
        lambda path: np.savez(path, coef=y),
        lambda path: rewrite(path, **{"jaxreg.json": "[]"}),
        lambda path: edit_manifest(path, format="other"),
    ],
    ids=["text", "pickle", "npz", "other JSON", "other format"],
)
def test_a_foreign_file_is_called_one(spoil, saved):
    spoil(saved)
    with pytest.raises(ValueError, match=r"result\.npz is not a jaxreg file"):
        jaxreg.load(saved)


def test_a_newer_file_asks_for_an_upgrade(saved):
    edit_manifest(saved, version=99, result={"something": "new"})
    with pytest.raises(ValueError, match="newer jaxreg, in format version 99.*Upgrade"):
        jaxreg.load(saved)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda path: rewrite(path, **{"coef.npy": None}),
        lambda path: rewrite(path, **{"jaxreg.json": "{"}),
        lambda path: edit_manifest(path, version="1"),
        lambda path: edit_manifest(path, result=3),
        lambda path: edit_manifest(path, result={"fit": {}}),
        lambda path: edit_manifest(path, result={"pathlib.Path": []}),
    ],
    ids=["no array", "bad JSON", "bad version", "no result", "no fields", "unknown kind"],
)
def test_a_file_with_a_part_missing_is_called_damaged(spoil, saved):
    spoil(saved)
    with pytest.raises(ValueError, match="damaged"):
        jaxreg.load(saved)


def test_a_pickled_array_is_never_unpickled(saved, tmp_path):
    np.save(tmp_path / "objects.npy", np.array([1, 2, 3], object))
    rewrite(saved, **{"coef.npy": (tmp_path / "objects.npy").read_bytes()})
    with pytest.raises(ValueError, match="allow_pickle"):
        jaxreg.load(saved)


@pytest.mark.parametrize("failure", [OSError("No space left on device"), KeyboardInterrupt()])
def test_a_save_that_fails_midway_leaves_the_old_file_and_nothing_else(failure, saved, monkeypatch):
    def write_a_little(member, *args, **kwargs):
        member.write(b"\x93NUMPY")
        raise failure

    before = saved.read_bytes()
    monkeypatch.setattr(np.lib.format, "write_array", write_a_little)
    with pytest.raises(type(failure)):
        jaxreg.save(result_of("sweep"), saved)
    assert saved.read_bytes() == before and list(saved.parent.iterdir()) == [saved]


@pytest.mark.skipif(os.name != "posix", reason="POSIX permissions and links")
def test_saving_treats_permissions_and_links_as_an_ordinary_write_does(saved, tmp_path):
    (tmp_path / "plain").touch()
    assert saved.stat().st_mode == (tmp_path / "plain").stat().st_mode
    saved.chmod(0o600)
    (tmp_path / "link").symlink_to(saved)
    jaxreg.save(result_of("sweep"), tmp_path / "link")
    assert type(jaxreg.load(saved)) is jaxreg.Sweep and saved.stat().st_mode & 0o777 == 0o600


def test_the_path_is_used_as_given_and_equal_results_give_equal_bytes(saved, tmp_path):
    other = tmp_path / ("ø " + "x" * 250)
    jaxreg.save(jaxreg.load(str(saved)), str(other))
    assert other.read_bytes() == saved.read_bytes()


def test_bad_arguments_are_named(path, tmp_path):
    model = result_of("fit")
    with pytest.raises(TypeError, match=r"save\(result, path\) takes a Fit, .* not a str"):
        jaxreg.save(str(path), model)
    with pytest.raises(TypeError, match="estimator's result_"):
        jaxreg.save(jaxreg.estimators.Ridge(), path)
    with pytest.raises(TypeError, match="path must be a str"):
        jaxreg.save(model, None)
    with pytest.raises(FileNotFoundError, match="no folder .*absent"):
        jaxreg.save(model, tmp_path / "absent" / "model.npz")
    with pytest.raises(ValueError, match="is a folder"):
        jaxreg.save(model, tmp_path)
    with pytest.raises(FileNotFoundError):
        jaxreg.load(path)
    assert not list(tmp_path.iterdir())
