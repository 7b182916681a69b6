"""The progress bar and Ctrl-C, as a user meets them."""

import contextlib
import importlib
import io
import os
import re
import select
import signal
import subprocess
import sys
import time

import nbformat
import pytest
from nbclient import NotebookClient
from showcase import LAMS, X, y

import jaxreg

BAR = re.compile(r"jaxreg: +\d+%")
PATIENCE = 120


class Terminal(io.StringIO):
    def isatty(self):
        return True


def stderr_of(stream, pause=0.0, **options):
    """What a cross-validation writes, when its metric holds it up once for `pause` seconds."""
    pauses = iter([pause])

    def metric(y_true, y_pred):
        time.sleep(next(pauses, 0))
        return -((y_true - y_pred) ** 2).mean()

    with contextlib.redirect_stderr(stream):
        jaxreg.cross_validate(X, y, LAMS, metric=metric, **options)
    return stream.getvalue()


def test_slow_work_shows_a_bar_in_a_terminal_and_then_clears_it():
    written = stderr_of(Terminal(), pause=2.1)
    assert BAR.search(written)
    assert "\n" not in written and not written.rstrip("\r").rpartition("\r")[2].strip()


def test_a_log_stays_silent_even_if_jupyter_is_imported():
    importlib.import_module("ipykernel")
    assert stderr_of(io.StringIO(), pause=2.1) == ""


def test_the_progress_option_overrules_the_default():
    assert BAR.search(stderr_of(io.StringIO(), progress=True))
    assert stderr_of(Terminal(), pause=2.1, progress=False) == ""


SLOW_CELL = """
import time, jaxreg
pauses = iter([2.1])
def metric(y_true, y_pred):
    time.sleep(next(pauses, 0))
    return 0
jaxreg.cross_validate([[0], [1], [2], [3]], [1, 3, 2, 6], [1], cv=2, metric=metric, refit=False)
"""


def test_a_notebook_shows_the_bar_and_then_the_result_as_html():
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(SLOW_CELL)])
    *streams, result = NotebookClient(notebook, timeout=PATIENCE).execute().cells[0].outputs
    assert BAR.search("".join(stream.text for stream in streams))
    assert "<table>" in result.data["text/html"]


# Left alone, these million fits would take many times PATIENCE.
LONG_SWEEP = """
import signal, jax, numpy as np, jaxreg
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits "ignore"
rng = np.random.default_rng(0)
X, Y = rng.normal(size=(50_000, 8)), rng.integers(2, size=(50_000, 1000), dtype=np.int8)
try:
    jaxreg.sweep(X, Y, np.logspace(-3, 6, 1000), family="logistic")
except KeyboardInterrupt:
    print("interrupted", jax.numpy.zeros(1).dtype)
"""


@pytest.mark.skipif(os.name != "posix", reason="needs a pseudo-terminal")
def test_ctrl_c_stops_a_long_sweep_and_leaves_jax_as_it_was(optimised_children):
    import termios

    screen, terminal = os.openpty()
    termios.tcsetwinsize(terminal, (24, 100))
    command = [sys.executable, "-c", LONG_SWEEP]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=terminal, text=True) as child:
        os.close(terminal)
        try:
            # The bar is the sign that the solver is at work.
            written = ""
            while not BAR.search(written):
                assert select.select([screen], [], [], PATIENCE)[0], f"no bar, only {written!r}"
                written += os.read(screen, 4096).decode(errors="replace")
            child.send_signal(signal.SIGINT)
            printed, _ = child.communicate(timeout=PATIENCE)
        finally:
            child.kill()
            os.close(screen)
    assert (printed, child.returncode) == ("interrupted float32\n", 0)
