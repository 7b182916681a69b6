"""The format is a promise: the files under tests/saved must load for ever. Never rewrite them.

`expected.json` has the public attributes of each result before it was saved. The data is
A (x = 0, 1, 2, 3; y = 1, 3, 2, 6) or B (x = 0, …, 7; y = 0, 0, 1, 0, 1, 0, 1, 1).
"""

import dataclasses
import datetime as dt
import json
import operator
import re
import zipfile
from decimal import Decimal
from fractions import Fraction
from pathlib import Path
from uuid import UUID
from zoneinfo import ZoneInfo

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_equal

import jaxreg
from jaxreg.runtime import labels
from jaxreg.runtime.shown import Shown
from jaxreg.storage import records

SAVED = Path(__file__).parents[1] / "saved"
CURRENT = sorted((SAVED / f"v{records.VERSION}").glob("*.npz"))
GAMMA = jaxreg.Family(lambda eta, y: y * jnp.exp(-eta) + eta, mean=jnp.exp)
NAMES = [
    *("größe", 1, 2.5, None, float("inf"), ("a", 1), b"\xff", np.float32(0.1)),
    *(Decimal("0.10"), Fraction(1, 3), UUID(int=7), np.datetime64("2023-05")),
    *(dt.date(2024, 2, 29), dt.time(1, 2, 3), dt.timedelta(1, 2, 3)),
    dt.datetime(2024, 7, 1, 12, tzinfo=ZoneInfo("Europe/Oslo")),
    pd.Timestamp("2024-01-01 00:00:00.000000001"),
    *(pd.Timedelta(5), pd.Period("2024Q1"), pd.Interval(0, 1, "left"), pd.NA, pd.NaT),
]


def load(path):
    return jaxreg.load(path, GAMMA if "custom" in path.name else None)


def version_1(name):
    return load(SAVED / "v1" / f"{name}.npz")


def manifest_of(path):
    return json.loads(zipfile.Path(path, "jaxreg.json").read_bytes())


def keys_in(node):
    children = node.values() if isinstance(node, dict) else node if isinstance(node, list) else ()
    return set(node if isinstance(node, dict) else ()).union(*map(keys_in, children))


@pytest.mark.parametrize(
    "path", sorted(SAVED.glob("v*/*.npz")), ids=lambda path: f"{path.parent.name} {path.stem}"
)
def test_every_file_loads_with_the_values_that_were_saved(path):
    expected = json.loads((path.parent / "expected.json").read_text())[path.stem]
    result = load(path)
    assert repr(result).startswith(expected.pop("type"))
    for attribute, value in expected.items():
        found = np.asarray(operator.attrgetter(attribute)(result))
        assert found.shape == np.shape(value), attribute
        if found.dtype.kind == "f":
            assert_allclose(found, value, rtol=1e-12, atol=1e-14, err_msg=attribute)
        else:
            assert_equal(found.tolist(), value, attribute)


def test_version_1_models_predict_the_known_answers():
    logistic = version_1("fit")  # B, at λ = 1
    new = pd.DataFrame({"note": ["a", "b"], "x": [0, 7]})
    assert_allclose(logistic.decision_function(new), [-1.7739655, 1.7739655], rtol=1e-6)
    assert logistic.predict(new).tolist() == ["no", "yes"]
    assert_allclose(version_1("fit_custom").predict([[2]]), [18], rtol=1e-5)
    assert_allclose(version_1("descent").theta, [1.5, 1], rtol=1e-4)
    assert_allclose(version_1("cross_validation").mean_loss[1], 833 / 180)

    standardized = version_1("sweep")  # A, at λ = 0 and 2
    assert_allclose(standardized.coef, [[7 / 5], [14 / 15]])
    factored = version_1("sweep_factored")  # A and twice A, with an offset of zero
    slopes = 7 / (5 + factored.lams[:, None]) * [1, 2]
    assert_allclose(factored.predict([[2.5]], offset=0)[:, 0], slopes + [3, 6])
    assert_allclose(factored[1].coef, slopes[1:2])
    with pytest.raises(ValueError, match="pass offset="):
        factored.predict([[2.5]])


def test_version_1_knows_no_cause_for_an_unconverged_fit(tmp_path):
    with np.load(SAVED / "v1" / "sweep.npz") as saved:
        members = {name: saved[name] for name in saved.files}
    with zipfile.ZipFile(tmp_path / "old.npz", "w") as archive:
        archive.writestr("jaxreg.json", members.pop("jaxreg.json"))
        for name, array in (members | {"converged": np.array([False, True])}).items():
            with archive.open(f"{name}.npy", "w") as member:
                np.save(member, array)
    sweep = jaxreg.load(tmp_path / "old.npz")
    assert sweep.status.tolist() == [jaxreg.Status.UNKNOWN, jaxreg.Status.CONVERGED]
    assert sweep[0].status is jaxreg.Status.UNKNOWN
    assert version_1("cross_validation").reason is None
    assert not version_1("permutation_test").null_status.any()


def test_a_version_1_bootstrap_still_knows_the_rows_of_each_draw():
    result, x, y = version_1("bootstrap"), np.arange(4), np.array([1, 3, 2, 6])
    for draw, (slope,) in enumerate(result.coef):
        counts = result.counts(draw)
        centred = x - np.average(x, weights=counts)
        assert slope == pytest.approx(counts @ (centred * y) / (counts @ centred**2 + 2))


def test_a_version_3_table_model_predicts_the_known_answers():
    """A with a gap in x, and A with terms at so large a λ that only the smooth's line is left."""
    gaps, terms = load(SAVED / "v3" / "fit_gaps.npz"), load(SAVED / "v3" / "fit_terms.npz")
    assert_allclose(gaps.predict([[2], [np.nan]]), np.r_[2.3, 1.15 * 4 / 3 - 4 / 11] + 1.55757576)
    rows = pd.DataFrame({"x": [4.0, 0], "u": [9, 9], "c": ["b", "a"]})
    assert_allclose(terms.predict(rows), [6.5, 0.9], rtol=1e-6)


def test_version_3_kernels_matrices_and_families_predict_the_known_answers():
    assert_allclose(load(SAVED / "v3" / "fit_kernel.npz").predict([[1.5]]), 2.84067146)
    fit = load(SAVED / "v3" / "fit_matrix.npz")  # A, whose one coefficient has P = 1
    assert fit.family == jaxreg.NegativeBinomial(0.5)
    assert_allclose(fit.predict([[1]]), np.exp(0.35702604 + 0.4520639), rtol=1e-6)


def test_version_4_curves_surfaces_lists_and_means_give_the_known_answers():
    rows = {"t": [2.5, 11], "c": ["a", "b"], "u": [0.5, 3], "v": [2, 1], "emb": [[1, 2], None]}
    found = load(SAVED / "v4" / "fit_curves.npz").predict(pd.DataFrame(rows))
    assert_allclose(found, [2.58176476, 1.94247602])
    plain = load(SAVED / "v4" / "fit_means.npz")  # A, at λ = 2
    assert_allclose(plain.contributions([[4]], centre=True)[0], [2.5])


def test_version_1_labels_have_their_types():
    model = version_1("fit_labels")
    assert repr(model.feature_names) == repr(NAMES)
    assert repr(model.classes.tolist()) == "[Decimal('0.5'), Decimal('1.50')]"


@pytest.mark.parametrize("path", CURRENT, ids=lambda path: path.stem)
def test_save_still_writes_the_format_whose_version_it_claims(path, tmp_path):
    jaxreg.save(load(path), tmp_path / path.name)
    # A family's fingerprint is computed again, and its last digits depend on the machine.
    old, new = (
        re.sub(r'"custom_family": \[.*?\]', "", json.dumps(manifest_of(file), sort_keys=True))
        for file in (path, tmp_path / path.name)
    )
    assert new == old


def test_every_kind_and_field_has_a_file_and_a_line_in_the_manual():
    stored = set().union(*(keys_in(manifest_of(path)["result"]) for path in CURRENT))
    assert records.RECORDS.keys() | labels.LABELS.keys() <= stored
    page = (SAVED.parents[1] / "docs" / "saving.md").read_text(encoding="utf-8")
    assert stored <= set(re.findall(r"`(\w+)`", page))


def test_every_result_class_has_a_record():
    def results(cls):
        found = {cls} if dataclasses.is_dataclass(cls) else set()
        return found.union(*map(results, cls.__subclasses__()))

    ours = {cls for cls in results(Shown) if cls.__module__.startswith("jaxreg.")}
    assert ours <= {record.cls for record in records.RESULTS.values()}


@pytest.mark.parametrize("kind", records.RECORDS)
def test_a_record_leaves_out_no_field(kind):
    cls, stored = records.RECORDS[kind]
    fields = getattr(cls, "_fields", None) or [field.name for field in dataclasses.fields(cls)]
    assert sorted(stored.values()) == sorted(fields)


def test_version_4_variances_are_those_of_anova():
    tuned = load(SAVED / "v4" / "tuning_reml.npz")  # The pairs (1, 3), (4, 6) and (10, 12)
    assert_allclose([tuned.dispersion, tuned.std_of["g"] ** 2], [2, (42 - 2) / 2], rtol=1e-4)
