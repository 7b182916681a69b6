"""Rows sharded over several devices. JAX fixes their number at start-up, so a child runs these."""

import os
import re
import subprocess
import sys
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pytest
import reference
import routes
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from samples import LAMS, any_best_lam, assert_solves, sample, thirds

import jaxreg
from jaxreg.design import placement

pytestmark = any_best_lam
DUMP = os.environ.get("JAXREG_TEST_DUMP")
in_child = pytest.mark.skipif(not DUMP, reason="runs in the child process that has three devices")


@pytest.mark.skipif(bool(DUMP), reason="this is the child")
def test_on_three_simulated_devices(tmp_path):
    environment = os.environ | {
        "JAXREG_TEST_DUMP": str(tmp_path),
        "JAX_PLATFORMS": "cpu",
        "JAX_NUM_CPU_DEVICES": "3",
        "JAX_ENABLE_COMPILATION_CACHE": "false",
        "XLA_FLAGS": f"{os.environ['XLA_FLAGS']} --xla_dump_to={tmp_path} --xla_dump_hlo_as_text",
    }
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", __file__]
    child = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert child.returncode == 0, child.stdout[-4000:]
    assert " 1 skipped" in child.stdout


@pytest.mark.parametrize("devices", ["cpu", [], [0], jax.devices()[:1] * 2])
def test_devices_must_be_a_list_of_distinct_devices(devices):
    with pytest.raises((TypeError, ValueError), match="devices must"):
        jaxreg.fit(*sample("linear"), devices=devices)


def compiled_programs():
    return {path: path.read_text() for path in Path(DUMP).glob("*after_optimizations.txt")}


def sharded(X, devices):
    with jax.enable_x64(True):
        return jax.device_put(X, NamedSharding(Mesh(devices, ("data",)), PartitionSpec("data")))


@in_child
@pytest.mark.parametrize(
    ("family", "how"), [("linear", "in blocks"), ("linear", "placed"), ("logistic", "whole")]
)
def test_sharded_rows_are_never_gathered_and_give_the_right_answer(family, how):
    placed = how == "placed"
    # No other array has 37 or 38 columns, and 3001 rows do not divide evenly.
    X, y = reference.make_data(family, 3000 if placed else 3001, 37)
    before, folds = compiled_programs(), np.arange(len(X)) * 3 // len(X)
    given = sharded(X, jax.devices()[::-1]) if placed else X
    with routes.forced("device" if how == "whole" else "chosen", copies=how != "in blocks"):
        result = jaxreg.cross_validate(
            given, y, LAMS, cv=folds, family=family, devices=None if placed else jax.devices()
        )
    assert_solves(result.sweep, X, y, family)
    coef, intercept = reference.solve(X[folds != 1], y[folds != 1], LAMS[0], family)
    losses = reference.held_out_loss(family, X @ coef + intercept, y)
    assert result.loss[1, 0] == pytest.approx(losses[folds == 1].mean())

    programs = compiled_programs()
    assert any("all-reduce" in text for path, text in programs.items() if path not in before)
    for text in programs.values():
        assert not re.search("all-gather|all-to-all|collective-permute", text)
        for result_types in re.findall(r"= (.*) all-reduce\(", text):
            assert not re.search(r"\d{3,},3[78]\]", result_types)


@in_child
@pytest.mark.parametrize("shape", ["tall", "wide"])
def test_scores_and_predictions_follow_the_rows(shape):
    X, y = sample("linear", shape)
    for cv in (thirds(X), "loo"):
        given = {"cv": cv, "metric": "pearson", "keep_predictions": True}
        expected = jaxreg.cross_validate(X, y, LAMS, **given)
        found = jaxreg.cross_validate(sharded(X, jax.devices()), y, LAMS, **given)
        np.testing.assert_allclose(found.mean_score, expected.mean_score, rtol=1e-9)
        np.testing.assert_allclose(found.predictions, expected.predictions, rtol=1e-9)


@in_child
def test_an_array_on_another_device_is_fitted_there():
    X, y = sample("linear")
    with jax.enable_x64(True):
        placed = jax.device_put(X, jax.devices()[2])
    with jax.transfer_guard_device_to_device("disallow_explicit"):
        fit = jaxreg.fit(placed, y, 1.0)
    assert_solves(fit, X, y, tol=1e-10)
    np.testing.assert_allclose(fit.predict(placed), fit.predict(X))


@in_child
def test_a_callers_mesh_is_left_alone_or_named():
    X, y = sample("linear")
    mesh = jax.make_mesh((3,), ("data",), axis_types=(jax.sharding.AxisType.Explicit,))
    with jax.enable_x64(True):
        placed = jax.device_put(X, NamedSharding(mesh, PartitionSpec("data")))
    with jax.set_mesh(mesh):
        fit = jaxreg.fit(placed, y, 1.0)
        assert jax.sharding.get_abstract_mesh().axis_names == ("data",)
    assert_solves(fit, X, y, tol=1e-10)
    for function in (jaxreg.solve, jaxreg.normal_equation):
        with jax.enable_x64(True), pytest.raises(TypeError, match="Explicit mesh axis"):
            function(placed, y, 1.0)


@in_child
def test_factorisations_on_every_device_at_once_do_not_use_up_the_threads():
    X, y = reference.make_data("poisson", 24, 40)
    result = jaxreg.cross_validate(
        X, y, [1, 3, 10, 30], cv=3, family="poisson", devices=jax.devices()
    )
    assert_solves(result.sweep, X, y, "poisson")


@pytest.fixture
def card():
    """The last device stands for a card, and is JAX's default as a card would be."""
    device = jax.devices()[2]
    before = device.client.live_executables()  # Holding them keeps their ids in use.

    def used():
        new = [x for x in device.client.live_executables() if id(x) not in set(map(id, before))]
        return any(device in program.local_devices() for program in new)

    with mock.patch.object(placement, "is_card", lambda x: x == device), jax.default_device(device):
        jax.clear_caches()
        yield used


@in_child
def test_a_small_job_leaves_the_card_alone(card):
    X, y = reference.make_data("poisson", 3000, 40)
    own = jaxreg.Family(lambda eta, y: jax.numpy.exp(eta) - y * eta, mean=jax.numpy.exp)
    for family in ("poisson", own):
        result = jaxreg.cross_validate(X, y, family=family, metric="r2", keep_predictions=True)
        result.best.score(X, y)
        jaxreg.standard_errors(result.best, X, y)
    jaxreg.tune_penalties(X, y, np.arange(40) % 2, family="poisson", cv="alo")
    jaxreg.bootstrap(X, y > 1, 1.0, draws=5, family="logistic").fit.predict_proba(X)
    assert not card()
    jaxreg.fit(X, y, jit=True)
    assert card()


@in_child
def test_a_job_goes_to_the_card_once_it_repays_the_compiling_unless_jit_is_off(card):
    X, y = sample("linear")
    with mock.patch.object(placement, "COMPILING_CLOSED_FORM", 0):
        jaxreg.fit(X, y, jit=False)
        assert not card()
        assert_solves(jaxreg.fit(X, y), X, y, tol=1e-10)
    assert card()
