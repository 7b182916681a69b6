"""The benchmark measures the right thing and survives its peers. No test judges a time."""

import operator
import pickle
import shutil
import time
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from samples import logistic_penalty
from sklearn.linear_model import LogisticRegression, PoissonRegressor, Ridge
from sklearn.model_selection import PredefinedSplit, cross_val_predict

import jaxreg
from benchmarks import __main__ as command
from benchmarks import report, store
from benchmarks.case import Answer, Case, Contender, Unavailable, require
from benchmarks.contenders import ours, paths
from benchmarks.data import Shape, generate
from benchmarks.newton_step import newton_step
from benchmarks.reference import check_grid, coefficient_error, reference
from benchmarks.runner import ROOT, Runner, find_fault
from benchmarks.suites import SUITES, gpu

STORED = store.FOLDER / "results.jsonl"


@pytest.fixture(autouse=True)
def private_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def finished(first, warm=None, **figures):
    times = {"first_seconds": first, "warm_seconds": warm, "peak_bytes": 2, "loaded_bytes": 1}
    return {"status": "ok", **times, "run": "2030-01-01 a", "machine": "M", **figures}


def timed_out(seconds):
    return {"status": "timeout", "note": f"over {seconds} s", "timeout": seconds}


def summary(name, entries):
    [suite] = command.select([name], ["*"], False)
    return report.summary(suite, {name: entries})


def checked(name, label):
    """A contender's figures on a case's tiny data, from this process."""
    [case] = command.select([name], ["*"], False)[0].cases
    contender, data = case.contenders[label], case.data(True)
    answer = contender.run(contender.prepare(data) if contender.prepare else data)
    return answer.figures | case.check(data, answer)


def test_a_quick_run_stores_right_answers_with_their_machine(tmp_path, capsys):
    options = ["grids/ridge-tall", "--quick", "--output", str(tmp_path)]
    assert command.main(options) == 0
    entries = store.load(tmp_path / "quick.jsonl")["grids/ridge-tall"]
    assert list(entries) == ["jaxreg", "sklearn-ridgecv-svd"]
    for entry in entries.values():
        assert entry["error"] < 1e-9 and entry["machine"] == store.describe_machine()
        assert {"first_seconds", "warm_seconds", "peak_bytes", "floor_seconds"} <= set(entry)
    assert not (tmp_path / "results.jsonl").exists()
    capsys.readouterr()
    assert command.main([*options, "--report"]) == 0
    assert "| `ridge-tall` | sklearn-ridgecv-svd | ok |" in capsys.readouterr().out


def test_each_way_of_not_finishing_is_reported(tmp_path, monkeypatch):
    monkeypatch.setenv("ABSENT_PYTHON", str(tmp_path / "absent"))
    wrong = partial(Answer, figures={"error": 1e-3})
    expected = {
        "peer": (Contender(wrong), "ok"),
        "jaxreg": (Contender(wrong), "wrong"),
        "missing": (Contender(wrong, ("absent_peer",)), "skipped"),
        "elsewhere": (Contender(wrong, python="ABSENT_PYTHON"), "skipped"),
        "broken": (Contender(len), "failed"),
        "slow": (Contender(time.sleep, timeout=0.01), "timeout"),
    }
    contenders = {name: contender for name, (contender, _) in expected.items()}
    case = Case("case", partial(operator.mul, 600), contenders)
    found = dict(Runner(tmp_path, quick=True).run(SUITES["loops"], case))
    assert {k: x["status"] for k, x in found.items()} == {k: x[1] for k, x in expected.items()}
    assert found["missing"]["note"] == "absent_peer is not installed"
    for limit, status in [({"memory": 1}, "out of memory"), ({"deadline": 0}, "skipped")]:
        found = dict(Runner(tmp_path, **limit).run(SUITES["loops"], case))
        assert {entry["status"] for entry in found.values()} == {status}


def test_a_module_missing_from_an_installed_package_is_no_skip():
    with pytest.raises(ModuleNotFoundError):
        require("numpy.absent")


def test_absent_data_is_skipped(monkeypatch):
    monkeypatch.delenv("JAXREG_DATA", raising=False)
    with pytest.raises(Unavailable, match="JAXREG_DATA"):
        SUITES["real"].cases[0].data(True)


@pytest.mark.parametrize(
    "own, peer_loss, status",
    [({}, 1.0, 0), ({}, 0.9, 1), ({"status": "wrong"}, 1.0, 1), ({"status": "skipped"}, 1.0, 2)],
)
def test_results_are_stored_as_they_come_and_decide_the_status(
    own, peer_loss, status, tmp_path, monkeypatch
):
    def run(self, suite, case):
        yield "jaxreg", finished(99.0, loss=1.0, note="") | own
        assert "jaxreg" in store.load(tmp_path / "quick.jsonl")["gpu/fashion"]
        yield "sklearn-array-api", {"status": "failed", "note": ""}
        yield "optax-lbfgs", finished(1.0, loss=peer_loss)

    monkeypatch.setattr(Runner, "run", run)
    assert command.main(["gpu/fashion", "--quick", "--output", str(tmp_path)]) == status


def test_the_gpu_suite_refuses_a_cpu(tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    with pytest.raises(SystemExit, match="No GPU"):
        command.main(["gpu", "--output", str(tmp_path / "gpu")])
    assert not (tmp_path / "gpu").exists()


def test_the_gpu_suite_names_tests_that_exist():
    assert [path for path in gpu.TESTS if not (ROOT / path).is_file()] == []


def test_a_failed_test_on_the_card_is_named(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    (tmp_path / "test_x.py").write_text("def test_a(): assert 1\ndef test_b(): assert 0\n")
    figures = gpu.run_tests(["test_x.py"]).figures
    assert figures == {"status": "failed", "note": "test_x.py failed, 1 passed", "passed": 1}


@pytest.mark.parametrize(
    "arguments, message",
    [
        (["rael"], "no suite is called 'rael'"),
        (["real/digist"], "no case matches"),
        (["--only", "sklaern"], "no contender"),
        (["--minutes", "0"], "invalid positive"),
        (["--publish", "real"], "every stored suite"),
    ],
)
def test_a_mistake_on_the_command_line_is_refused(arguments, message, capsys):
    with pytest.raises(SystemExit):
        command.main(arguments)
    assert message in capsys.readouterr().err


def test_a_whole_run_starts_with_real_data_and_needs_no_card():
    names = [suite.name for suite in command.select([], ["*"], False)]
    assert names[0] == "real" and set(SUITES) - set(names) == {"gpu", "h100"}


@pytest.mark.parametrize("suite", SUITES.values(), ids=SUITES)
def test_each_case_can_be_sent_to_a_worker_and_shown(suite):
    names = [case.name for case in suite.cases]
    assert len(set(names)) == len(names) and set(suite.columns) <= set(report.COLUMNS)
    for case in suite.cases:
        assert "jaxreg" in case.contenders and case.base in ("", *names)
        assert pickle.dumps((case.data, case.check, case.contenders, case.slower))


@pytest.mark.parametrize("rows, features", [(120, 6), (30, 50)])
@pytest.mark.parametrize(
    "family, outputs", [("linear", 2), ("logistic", 1), ("softmax", 3), ("poisson", 1)]
)
def test_the_reference_agrees_with_scikit_learn(family, outputs, rows, features):
    _, X, y, _, lams, _ = generate(Shape(family, rows, features, outputs, 2, (0.5, 50)))
    newton = {"solver": "newton-cholesky", "tol": 1e-11}
    for lam, coef in zip(lams, reference(family, X, y, lams), strict=True):
        model = {
            "linear": Ridge(lam),
            "poisson": PoissonRegressor(alpha=lam / rows, **newton),
        }.get(family, LogisticRegression(**logistic_penalty(lam), **newton))
        np.testing.assert_allclose(coef.T, np.atleast_2d(model.fit(X, y).coef_), atol=1e-8)


def test_the_error_is_that_of_the_worst_target():
    problem = generate(Shape("linear", 50, 4, 3, 3, (1, 100)))
    coef = reference("linear", problem.X, problem.y, problem.lams)
    coef[1, :, 2] *= 1.01
    assert coefficient_error(problem, problem.lams, coef) == pytest.approx(0.01)


@pytest.mark.parametrize("family, outputs", [("linear", 1), ("logistic", 1), ("softmax", 4)])
def test_a_newton_step_measures_the_error_of_a_fit(family, outputs):
    _, X, y, *_ = generate(Shape(family, 600, 12, outputs))
    fit = jaxreg.fit(X, y, 3.0, family=family, tol=1e-9)
    assert newton_step(X, y, fit) < 1e-8
    assert newton_step(X, y, replace(fit, coef=1.001 * fit.coef)) == pytest.approx(0.001, 0.05)


def test_every_choice_of_lam_is_scored_on_held_out_rows():
    problem = generate(Shape("linear", 40, 20, 1, 9, (1e-2, 1e4)))

    def fit_path(family, X, y, lams):
        fits = [Ridge(lam).fit(X, y) for lam in lams]
        return np.array([fit.intercept_ for fit in fits]), np.array([fit.coef_ for fit in fits])

    def held_out(lam):
        folds = PredefinedSplit(problem.folds)
        return np.mean(
            (cross_val_predict(Ridge(lam), problem.X, problem.y, cv=folds) - problem.y) ** 2
        )

    answer = paths.cross_validate(fit_path, problem)
    assert answer.lam == min(problem.lams, key=held_out)
    assert check_grid(problem, answer)["error"] < 1e-9
    assert ours.check_choice(problem, answer)["loss"] == pytest.approx(held_out(answer.lam))


@pytest.mark.parametrize(
    "name, label",
    [
        ("loops/fit-linear", "jaxreg"),
        ("jobs/kernel", "jaxreg"),
        ("jobs/bootstrap", "jaxreg"),
        ("jobs/bootstrap", "sklearn"),
        ("predict/polars-mixed-ridge", "jaxreg"),
    ],
)
def test_an_accurate_answer_passes_its_check(name, label):
    assert checked(name, label)["error"] <= 1e-6


def test_a_bootstrap_at_another_lam_is_wrong(monkeypatch):
    right = jaxreg.bootstrap
    monkeypatch.setattr(jaxreg, "bootstrap", lambda X, y, lam, **rest: right(X, y, 2 * lam, **rest))
    assert find_fault(checked("jobs/bootstrap", "jaxreg"), 1e-6).startswith("an error of")


@pytest.mark.parametrize("entry", [{"converged": False}, {"error": float("nan")}])
def test_an_unconverged_or_undefined_answer_is_wrong(entry):
    assert find_fault(entry, 1e-6)


def test_tuning_is_as_good_as_a_random_search():
    pytest.importorskip("himalaya")
    own, peer = (checked("tuning/1-by-10-groups", name) for name in ("jaxreg", "himalaya"))
    assert own["loss"] <= peer["loss"] < 1.1 * own["loss"]


def test_a_measurement_survives_a_skip_and_a_shorter_timeout(tmp_path):
    def after(entry):
        store.record(tmp_path / "results", {"case": "c", "contender": "peer", **entry})
        return store.load(tmp_path / "results")["c"]["peer"]["status"]

    entries = finished(100), {"status": "skipped"}, timed_out(10), timed_out(200), finished(300)
    assert [after(entry) for entry in entries] == ["ok", "ok", "ok", "timeout", "ok"]


def test_the_report_shows_a_miss_a_skip_and_a_ratio_across_runs():
    entries = {
        "jaxreg": finished(3, 2, error=1e-9, floor_seconds=0.5, run="2030-01-02 b"),
        "glmnet": finished(30, error=0.1),
        "glum": finished(90, error=1e-9),
        "adelie": {"status": "skipped", "note": "adelie is not installed"},
    }
    text = summary("grids/ridge-tall", entries)
    assert "| 2.0 s | glmnet 30 s | 15×† | 1e-9, 1e-1 | 45×† | 4.0× | 35×: **missed** |" in text
    assert "skipped (adelie is not installed)" in text and "2030-01-01, 2030-01-02: M" in text


def test_the_first_and_the_warm_call_each_meet_the_peers_quickest_setting():
    times = {"jaxreg": (1, 0.5), "sklearn": (2, 2), "sklearn-parallel": (7, 1.5), "sketch": (0.7,)}
    text = summary("real/ames", {name: finished(*x, loss=1.0) for name, x in times.items()})
    assert "| 2.0× | 3.0× | 1, 1 | sketch 0.70 s | sketch: **missed**; 2×, loss: met |" in text


def test_a_wrong_answer_meets_no_target():
    entries = {"jaxreg": finished(1, status="wrong", note="not converged"), "sklearn": finished(9)}
    text = summary("loops/fit-linear", entries)
    assert "0.5×: not judged" in text and "wrong (not converged)" in text


def test_only_the_tables_with_stored_results_are_rewritten():
    loops, jobs = (f"<!-- benchmarks:{x} -->old<!-- /benchmarks:{x} -->" for x in ("loops", "jobs"))
    skipped = {"jaxreg": {"status": "skipped", "note": ""}}
    results = {"loops/fit-linear": {"jaxreg": finished(1)}, "jobs/kernel": skipped}
    page = report.fill(loops + jobs, SUITES, results)
    assert "`fit-linear`" in page and page.endswith(jobs) and page.count("old") == 1


def test_the_performance_page_shows_the_stored_results(tmp_path):
    page = ROOT / "docs" / "performance.md"
    shutil.copy(page, tmp_path)
    report.publish(SUITES, store.load(STORED), tmp_path)
    assert (tmp_path / page.name).read_bytes() == page.read_bytes(), "run --publish"
    assert (tmp_path / "performance.png").stat().st_size > 0


def test_the_stored_results_name_known_cases_and_contenders():
    known = {
        f"{suite.name}/{case.name}": set(case.contenders | case.slower)
        for suite in SUITES.values()
        for case in suite.cases
    }
    assert all(set(entries) <= known[name] for name, entries in store.load(STORED).items())
