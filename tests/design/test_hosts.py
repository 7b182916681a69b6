"""Real fits in two processes, with every address on loopback."""

import io
import os
import pickle
import runpy
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import reference
from samples import any_best_lam, assert_solves

import jaxreg
from jaxreg.design import link

SCRIPT = Path(__file__).with_name("host.py")
TESTS = SCRIPT.parent.parent


def launch(scenario, folder):
    """Each process's exit status and output."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(map(str, [TESTS, TESTS.parent])),
        "JAX_PLATFORMS": "cpu",
        "JAX_NUM_CPU_DEVICES": "2" if scenario == "compiled" else "1",
    }
    logs = [folder / f"{process}.log" for process in range(2)]
    children = []
    try:
        for process, path in enumerate(logs):
            with path.open("w") as log:
                command = [sys.executable, SCRIPT, str(process), str(port), scenario, folder]
                children.append(subprocess.Popen(command, env=environment, stdout=log, stderr=log))
        statuses = [child.wait(timeout=400) for child in children]
    finally:
        for child in children:
            child.kill()
    return statuses, [path.read_text() for path in logs]


def run(scenario, folder):
    statuses, logs = launch(scenario, folder)
    assert statuses == [0, 0], "\n".join(log[-3000:] for log in logs)
    return [pickle.loads((folder / f"{process}.pickle").read_bytes()) for process in range(2)]


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    return run("fits", tmp_path_factory.mktemp("hosts"))


@any_best_lam
def test_every_process_gets_the_result_of_all_the_rows(outcomes):
    assert_results_of_an_array("jobs", outcomes)


@any_best_lam
def test_one_program_spans_the_devices_of_both_processes(tmp_path):
    outcomes = run("compiled", tmp_path)
    assert_results_of_an_array("compiled_jobs", outcomes)
    for _, spans, fault in outcomes:
        assert spans == [{4}, {2}, {4}, set()]  # A sparse X takes each host's first device.
        assert fault == "In process 1: no recipe"


def assert_results_of_an_array(name, outcomes):
    jobs = runpy.run_path(str(SCRIPT))[name]()
    for (X, by_row, given, _), first, second in zip(jobs, *(o[0] for o in outcomes), strict=True):
        expected = jaxreg.cross_validate(X, **by_row, **given)
        np.testing.assert_array_equal(first.best.classes, expected.best.classes)
        for field in ("lams", "best_lam", "mean_loss", "mean_score", "predictions"):
            np.testing.assert_array_equal(getattr(first, field), getattr(second, field))
            if getattr(expected, field) is not None:
                np.testing.assert_allclose(getattr(first, field), getattr(expected, field), 1e-5)
        np.testing.assert_array_equal(first.best.coef, second.best.coef)
        assert reference.relative_error(first.best.coef, expected.best.coef) < 2e-6


def test_bad_input_in_one_process_raises_in_both(outcomes):
    first, second = (faults for _, faults, _ in outcomes)
    assert first == second
    causes = [
        "In process 1: y has 44 rows but X has 45",
        "In process 1: X has a missing value (NaN) at row 2, column 3",
        "differ in X's columns: 5 against 4",
        "differ in lam: 1 against 2",
        "In process 1: fit() has no option 'alpha'",
        "In process 1: Cannot send frozenset",
    ]
    for message, cause in zip(first, causes, strict=True):
        assert cause in message


def test_local_devices_keep_a_fit_to_its_own_process(outcomes):
    for process, (_, _, alone) in enumerate(outcomes):
        assert_solves(alone, *reference.make_data("linear", 45, 5, seed=process))


@pytest.mark.parametrize(
    "array",
    [
        np.arange(6.0).reshape(2, 3).T,
        np.array(["ash", "λ"]),
        np.array([["ash", None], [1.5, b"x"]], object),
        np.array(["2020-01-01"], "datetime64[D]"),
        np.zeros((0, 3), np.float32),
    ],
)
def test_a_message_keeps_an_array_as_it_is(array):
    alone, inside = link.unpack(link.pack(array)), link.unpack(link.pack({"y": [array]}))
    for found in (alone, inside["y"][0]):
        np.testing.assert_array_equal(found, array, strict=True)


def test_a_message_with_a_pickle_is_refused():
    file = io.BytesIO()
    np.savez(file, tree=np.array([print], object))
    with pytest.raises(ValueError, match="allow_pickle"):
        link.unpack(np.frombuffer(file.getvalue(), np.uint8))


def test_a_lost_process_ends_the_other_with_an_error(tmp_path):
    statuses, logs = launch("lost", tmp_path)
    assert "first fit done" in logs[0], logs[0][-3000:]
    assert statuses[0] != 0
