"""Which jobs go to a card, and arrays that are already on one."""

import re
from pathlib import Path

import jax
import numpy as np
import pytest
import reference
import routes
from jax.experimental.sparse import BCOO
from samples import assert_solves
from traffic import traffic

import jaxreg
from jaxreg.design.placement import Job, host_work, repays
from jaxreg.estimators import Ridge

SEARCH = Job(folds=6, lams=np.inf)


@pytest.mark.parametrize(
    ("shape", "stored", "outputs", "closed_form", "job", "expected"),
    [
        ((569, 30), None, 1, False, SEARCH, False),
        ((60_000, 784), None, 10, False, SEARCH, False),
        ((10**6, 1000), None, 1, False, SEARCH, True),
        ((10**6, 1000), None, 1, False, Job(), False),
        ((10**6, 1000), 10**7, 1, False, SEARCH, False),
        ((1_280_000, 768), None, 1000, False, SEARCH, True),
        ((20_000, 500), None, 1, False, Job(folds=5, lams=40, repeats=1000), True),
        ((100_000, 300), None, 1, True, SEARCH, False),
        ((10_000, 20_000), None, 50_000, True, SEARCH, True),
    ],
)
def test_only_a_long_job_repays_a_card(shape, stored, outputs, closed_form, job, expected):
    work = host_work(shape, stored, outputs, closed_form, job)
    assert repays(work, 4, closed_form) == expected


def test_only_the_design_knows_of_meshes():
    package = Path(jaxreg.__file__).parent
    names = re.compile(r"\bMesh\b|\.mesh\b|shard_map|NamedSharding|set_mesh")
    found = {x.parent.name for x in package.rglob("*.py") if names.search(x.read_text("utf-8"))}
    assert found == {"design"}


class Tensor:
    """What another library's tensor on a card offers: DLPack, and no way to the host."""

    def __init__(self, values):
        with jax.enable_x64(True):
            self.array = jax.numpy.array(values)
        self.shape = self.array.shape

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("foreign", [False, True])
def test_an_x_on_the_card_is_used_where_it_lies(foreign, dtype):
    X, y = reference.make_data("logistic", 1500, 40)
    X, weight = X.astype(dtype), np.linspace(1, 2, len(y))
    tensor = Tensor(X)
    given = {"family": "logistic", "sample_weight": Tensor(weight)}
    with routes.forced("device"), traffic(False) as log:
        fit = jaxreg.fit(tensor if foreign else tensor.array, Tensor(y), 3.0, **given)
    used = [
        x for x in jax.tree.leaves([x.arguments for x in log.launches]) if np.shape(x) == X.shape
    ]
    assert {x.unsafe_buffer_pointer() for x in used} == {tensor.array.unsafe_buffer_pointer()}
    assert max(log.read) < X.nbytes / 4 and fit.coef.dtype == dtype
    tol = 1e-3 if dtype == np.float32 else 1e-6
    assert_solves(fit, X, y, "logistic", tol=tol, sample_weight=weight)


@pytest.mark.parametrize("route", ["chosen", "device"])
def test_estimators_and_predictions_take_dlpack(route):
    X, y = reference.make_data("linear", 60, 4)
    with routes.forced(route):
        model = Ridge().fit(Tensor(X), Tensor(y))
        found = model.predict(Tensor(X)), jaxreg.fit(X, y).predict(Tensor(X))
    np.testing.assert_allclose(found, [jaxreg.fit(X, y).predict(X)] * 2)


def test_a_tensor_on_a_device_that_jax_lacks_is_refused_with_the_remedy():
    class OnMetal(Tensor):
        def __dlpack_device__(self):
            return 8, 0

    with pytest.raises(TypeError, match=r"X lies on a device where JAX cannot.*\.cpu\(\)"):
        jaxreg.fit(OnMetal(np.eye(3)), [1, 2, 3])


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn", "float8_e5m2", "int4"])
def test_jaxs_short_types_are_numbers(dtype):
    X, y = reference.make_data("linear", 60, 4)
    short = jax.numpy.asarray(X.round().clip(-7, 7), dtype)
    assert_solves(jaxreg.fit(short, y), np.asarray(short).astype(float), y, tol=1e-3)


def test_jaxs_sparse_and_traced_arrays_are_refused_with_the_remedy():
    X, y = reference.make_data("linear", 20, 2)
    with pytest.raises(TypeError, match="X is a sparse tensor.*SciPy"):
        jaxreg.fit(BCOO.fromdense(X), y)
    with pytest.raises(TypeError, match="X is traced"):
        jax.jit(jaxreg.fit(X, y).contributions)(X)
