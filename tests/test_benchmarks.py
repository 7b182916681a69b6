"""The benchmark measures the right thing and survives its peers. No test judges a time."""

import json
import runpy
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from samples import logistic_penalty
from sklearn.linear_model import LogisticRegression, PoissonRegressor, Ridge
from sklearn.model_selection import PredefinedSplit, cross_val_predict

import jaxreg
from benchmarks import __main__ as command
from benchmarks import calls, card_jobs, gpu, predict, real, report, tables
from benchmarks.libraries import LIBRARIES, jaxreg_card, paths
from benchmarks.reference import coefficient_error, reference
from benchmarks.results import RESULTS_FILE, Results
from benchmarks.supervisor import Limits, supervise
from benchmarks.synthetic import Shape, generate
from benchmarks.workloads import WORKLOADS


@pytest.fixture(autouse=True)
def private_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def finished(seconds, error=1e-9, run="a"):
    return {
        "status": "ok",
        "first_seconds": seconds,
        "warm_seconds": None,
        "floor_seconds": 0.5,
        "error": error,
        "converged": None,
        "run": run,
    }


def timed_out(seconds):
    return {"status": "timeout", "note": "", "timeout_seconds": seconds, "run": "a"}


def test_the_smoke_run_gives_right_coefficients_and_one_lam(tmp_path):
    output = tmp_path / "results.json"
    assert command.main(["--smoke", "--output", str(output)]) == 0
    entries = Results.load(output).entries
    assert list(entries) == ["smoke-ridge", "smoke-logistic"]
    for by_library in entries.values():
        assert by_library["jaxreg"]["converged"]
        assert by_library["jaxreg"]["floor_seconds"] > 0
        for entry in by_library.values():
            assert entry["error"] < 1e-5
            assert entry["warm_seconds"] > 0
    ours, theirs = (entry["best_lam"] for entry in entries["smoke-logistic"].values())
    assert ours == pytest.approx(theirs)


@pytest.mark.parametrize("rows, features", [(120, 6), (30, 50)])
@pytest.mark.parametrize(
    "family, outputs", [("linear", 2), ("logistic", 1), ("softmax", 3), ("poisson", 1)]
)
def test_the_reference_agrees_with_scikit_learn(family, outputs, rows, features):
    _, X, y, lams, _ = generate(Shape(family, rows, features, outputs, 2, (0.5, 50)))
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
    assert coefficient_error(problem, coef, None) == pytest.approx(0.01)


def test_a_path_peer_is_scored_on_held_out_rows():
    problem = generate(Shape("linear", 40, 20, 1, 9, (1e-2, 1e4)))

    def fit_path(family, X, y, lams):
        fits = [Ridge(lam).fit(X, y) for lam in lams]
        return np.array([fit.intercept_ for fit in fits]), np.array([fit.coef_ for fit in fits])

    def held_out(lam):
        X, y = problem.X, problem.y
        return sum(
            np.sum((Ridge(lam).fit(X[train], y[train]).predict(X[test]) - y[test]) ** 2)
            for train, test in problem.splits()
        )

    answer = paths.cross_validate(fit_path, problem)
    assert answer.best_lam == min(problem.lams, key=held_out)
    assert coefficient_error(problem, answer.read_coef(), None) < 1e-9


@pytest.mark.parametrize(
    "library, limits, status",
    [
        (LIBRARIES["glmnet"], Limits(60), "skipped"),
        (LIBRARIES["glum"]._replace(adapter="absent"), Limits(60), "skipped"),
        (LIBRARIES["optax"], Limits(1e-3), "timeout"),
        (LIBRARIES["optax"], Limits(60, bytes=1e6), "out of memory"),
        (LIBRARIES["sklearn-ridgecv-svd"]._replace(settings={"mode": "?"}), Limits(60), "failed"),
    ],
)
def test_a_peer_that_cannot_finish_is_reported_so(library, limits, status, tmp_path, monkeypatch):
    monkeypatch.setenv("JAXREG_RSCRIPT", str(tmp_path / "absent"))
    WORKLOADS["smoke-ridge"].build().save(tmp_path / "problem.npz")
    outcome, coef = supervise(library, tmp_path / "problem.npz", limits)
    assert (outcome["status"], coef) == (status, None)


def test_absent_data_is_skipped(tmp_path, monkeypatch, capsys):
    monkeypatch.delenv("JAXREG_DATA", raising=False)
    assert command.main(["--workloads", "spambase", "--output", str(tmp_path / "out.json")]) == 0
    assert "skipped: set JAXREG_DATA" in capsys.readouterr().out


@pytest.mark.parametrize("option", ["--workloads", "--libraries"])
def test_a_misspelt_name_is_refused(option, capsys):
    with pytest.raises(SystemExit):
        command.main([option, "rigde"])
    assert "matches 'rigde'" in capsys.readouterr().err


def test_fastest_keeps_jaxreg_and_the_fastest_peer_that_finished():
    peers = {"glmnet": finished(9), "adelie": finished(7, error=0.1), "optax": timed_out(1)}
    options = command.parse(["--workloads", "logistic-wide", "--fastest"])
    [(_, libraries)] = command.plan(options, Results(entries={"logistic-wide": peers}))
    assert list(libraries) == ["jaxreg", "adelie"]


def test_a_measurement_survives_a_skip_and_a_shorter_timeout():
    results = Results(entries={"w": {"peer": finished(100)}})
    results.record("w", "peer", {"status": "skipped", "note": ""})
    results.record("w", "peer", timed_out(10))
    assert results.entries["w"]["peer"] == finished(100)
    results.record("w", "peer", timed_out(200))
    assert results.entries["w"]["peer"] == timed_out(200)


def test_the_summary_shows_a_missed_target_and_a_ratio_across_runs():
    entries = {"jaxreg": finished(2, run="b"), "glmnet": finished(30, 0.1), "glum": finished(90)}
    table = tables.summary(Results(entries={"ridge-tall": entries}), [WORKLOADS["ridge-tall"]])
    assert table.endswith("| 15×† | 35×, **missed** | 45×† (glum) | 4.0× |")


def test_the_performance_page_shows_the_stored_results(tmp_path):
    page = Path(shutil.copy(report.PAGE, tmp_path))
    report.main(["--page", str(page)])
    assert page.read_bytes() == report.PAGE.read_bytes(), "run python -m benchmarks.report"
    assert page.with_suffix(".png").stat().st_size > 0


def test_the_stored_results_name_known_workloads_and_libraries():
    known = {name: {"jaxreg", *workload.peers} for name, workload in WORKLOADS.items()}
    known |= {f"real-{name}": set(real.LIBRARIES) for name in real.TARGETS}
    for workload, entries in json.loads(RESULTS_FILE.read_text())["entries"].items():
        assert set(entries) <= known[workload]


def test_the_gpu_command_refuses_a_cpu(tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    with pytest.raises(SystemExit, match="No GPU"):
        gpu.main(["--output", str(tmp_path / "gpu")])
    assert not (tmp_path / "gpu").exists()


@pytest.mark.parametrize("classes", [2, 4])
def test_the_cards_check_measures_the_error_of_a_fit(classes):
    family, X, y, *_ = card_jobs.embeddings(classes, 12, 600)
    fit = jaxreg.fit(X.astype(float), y, 3.0, family=family, tol=1e-9)
    assert jaxreg_card.newton_step(X, y, fit) < 1e-8
    assert jaxreg_card.newton_step(X, y, replace(fit, coef=1.01 * fit.coef)) == pytest.approx(
        0.01, 0.05
    )


def test_the_gpu_command_writes_each_result_and_fails_on_a_wrong_answer(tmp_path, monkeypatch):
    seen = []

    def supervise(library, file, limits):
        seen.append(len((tmp_path / "results.jsonl").read_text().splitlines()))
        own = {"warm_seconds": 2.0, "loss": 1.0, "converged": True, "best_lam": 1.0}
        return finished(9.0, error) | own, None

    monkeypatch.setattr(gpu, "supervise", supervise)
    arguments = ["--output", str(tmp_path), "--rehearse", "--tests", "--jobs", "softmax-small"]
    for error, status in ((1e-4, 0), (1e-2, 1)):
        assert gpu.main(arguments) == status
        assert ("**wrong**" in (tmp_path / "report.md").read_text()) == (error > 1e-3)
    assert seen == [1, 2, 3] * 2


def test_the_real_sets_are_skipped_without_their_folder(tmp_path, monkeypatch, capsys):
    monkeypatch.delenv("JAXREG_DATA", raising=False)
    assert real.main(["--output", str(tmp_path / "results.json")]) == 0
    assert "Skipped" in capsys.readouterr().out and not list(tmp_path.glob("*.json"))


def test_the_first_and_the_warm_call_each_meet_the_peers_quickest_settings():
    times = {"jaxreg": (1.0, 0.5), "sklearn": (2.0, 2.0), "sklearn-parallel": (7.0, 1.5)}
    entries = {
        library: finished(first) | {"warm_seconds": warm, "loss": 1.0}
        for library, (first, warm) in times.items()
    }
    row = real.summary(Results(entries={"real-ames": entries})).splitlines()[-1]
    assert row == "| `ames` | 1.0 s | 2.0 s | 2.0× | 2×, met | 3.0× | 1, 1 |"


def test_the_sketchs_time_sets_a_limit():
    entries = {"jaxreg": finished(1.2), "sketch": finished(0.8), "liblinear": finished(3.0)}
    row = real.others(Results(entries={"real-reuters-words": entries})).splitlines()[-1]
    assert row == "| `reuters-words` | 1.2 s | 0.80 s | 1.1 s, **missed** | 3.0 s |"


def test_the_quick_calls_are_checked_and_timed(data_dir, capsys):
    calls.main(["--draws", "1", "--sets", "cancer"])
    printed = capsys.readouterr().out
    assert printed.count("| `fit`, ") == 2 and "| `cancer` |" in printed


def test_the_prediction_benchmark_checks_and_times_each_frame(capsys):
    predict.main(["--calls", "1"])
    assert capsys.readouterr().out.count("| `Ridge` |") == 3


def test_both_choices_of_lam_are_scored_on_the_jobs_folds(data_dir, tmp_path, monkeypatch):
    monkeypatch.setattr(real, "REPEAT_SECONDS", 0)
    output = tmp_path / "results.json"
    arguments = ["--sets", "diabetes", "--libraries", "jaxreg", "sklearn", "--output", str(output)]
    assert real.main(arguments) == 0
    entries = Results.load(output).entries["real-diabetes"]
    assert entries["jaxreg"]["error"] < 1e-6
    _, X, y, _, folds = runpy.run_path(str(data_dir.parent / "real.py"))["load"]("diabetes")
    for entry in entries.values():
        guess = cross_val_predict(Ridge(entry["best_lam"]), X, y, cv=PredefinedSplit(folds))
        assert entry["loss"] == pytest.approx(np.mean((guess - y) ** 2))
