import re
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

FOLDER = Path(__file__).parents[1] / "notebooks"
each_notebook = pytest.mark.parametrize(
    "path", sorted(FOLDER.glob("*.ipynb")), ids=lambda path: path.stem
)


def code(notebook):
    return [cell for cell in notebook.cells if cell.cell_type == "code"]


def outputs(notebook):
    return [output for cell in code(notebook) for output in cell.outputs]


def pictures(notebook):
    return sum("image/png" in output.get("data", {}) for output in outputs(notebook))


def stderr(notebook):
    return "".join(output.text for output in outputs(notebook) if output.get("name") == "stderr")


@each_notebook
def test_a_notebook_runs_without_warnings_and_draws_its_stored_pictures(
    path, tmp_path, monkeypatch, request
):
    # The kernel must draw into the notebook, whatever backend the tests were given.
    monkeypatch.delenv("MPLBACKEND", raising=False)
    if "probe" in path.stem:
        request.getfixturevalue("optimised_children")
    notebook = nbformat.read(path, as_version=4)
    stored = pictures(notebook)
    NotebookClient(notebook, timeout=300, resources={"metadata": {"path": tmp_path}}).execute()
    assert "Warning" not in stderr(notebook)
    assert pictures(notebook) == stored


@each_notebook
def test_a_notebook_is_stored_run_from_top_to_bottom_with_clean_outputs(path):
    notebook = nbformat.read(path, as_version=4)
    nbformat.validate(notebook)
    counts = [cell.execution_count for cell in code(notebook)]
    assert counts == list(range(1, len(counts) + 1)), "run `make notebooks`"
    assert pictures(notebook) and not stderr(notebook)
    for output in outputs(notebook):
        text = output.get("text") or output.get("data", {}).get("text/plain", "")
        assert not re.search(r"site-packages|/(home|Users|tmp)/| at 0x", text)
    assert path.stat().st_size < 1e6
