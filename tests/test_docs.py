"""The manual's examples run, its links lead somewhere, and its reference matches the code."""

import inspect
import re
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pytest

import jaxreg

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.M | re.S)


def anchors(page):
    prose = re.sub(r"^```.*?^```", "", page.read_text("utf-8"), flags=re.M | re.S)
    headings = re.findall(r"^#+ (.*)", prose, re.M)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", [*filter(examples, PAGES)], ids=lambda page: page.name)
def test_the_examples_run_without_a_warning(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    plt.switch_backend("agg")
    namespace = {}
    for example in examples(page):
        exec(compile(example, page.name, "exec"), namespace)
    plt.close("all")


def test_the_readmes_lines_of_jax_agree_with_the_one_call():
    idea = examples(ROOT / "README.md")[0]
    for name in ["mask", "jax.grad", "jax.vmap", "jax.jit"]:
        assert name in idea
    namespace = {}
    exec(idea, namespace)
    thetas, path = namespace["thetas"], namespace["path"]
    assert path.converged.all()
    np.testing.assert_allclose(thetas, np.c_[path.intercept, path.coef], atol=1e-4)


def test_the_readme_links_to_every_page():
    readme = (ROOT / "README.md").read_text("utf-8")
    for page in PAGES[1:]:
        assert f"]({page.relative_to(ROOT).as_posix()})" in readme


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_to_a_file_and_a_heading(page):
    for path, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]*))?\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            assert anchor in anchors(target), f"{path}#{anchor}"


def test_the_reference_names_every_export_and_option():
    reference = (ROOT / "docs" / "api.md").read_text("utf-8")
    for name in [*jaxreg.__all__, *inspect.signature(jaxreg.cross_validate).parameters]:
        assert re.search(rf"\b{name}\b", reference), name
