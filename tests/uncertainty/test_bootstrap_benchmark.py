import pytest

import jaxreg
from benchmarks import bootstrap


def test_the_tiny_benchmark_prints_a_table_of_accurate_answers(capsys):
    bootstrap.main(["--tiny", "--draws", "6"])
    heading, table, _, trials = capsys.readouterr().out.split("\n\n")
    rows = [line.strip("| ").split(" | ") for line in table.splitlines()[2:]]
    assert heading.startswith("6 draws") and all(solver in trials for solver in bootstrap.SOLVERS)
    assert [row[0].split()[0] for row in rows] == ["jaxreg,", "jaxreg,", "scikit-learn"]
    assert all(float(row[-1]) <= 1e-6 for row in rows)


def test_wrong_answers_get_no_time(monkeypatch):
    right = jaxreg.bootstrap
    monkeypatch.setattr(jaxreg, "bootstrap", lambda X, y, lam, **rest: right(X, y, 2 * lam, **rest))
    monkeypatch.setattr(bootstrap, "SOLVERS", ["newton-cholesky"])
    with pytest.raises(RuntimeError, match="Wrong answers"):
        bootstrap.main(["--tiny"])
