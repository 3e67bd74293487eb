"The package and the docs agree with the notebooks. Run as a script, this prints what `make docs` records"

import hashlib
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def fingerprint():
    "Of the pages and of all that they are made from, so that checking them needs no Quarto"
    public = [path for path in (ROOT / "nbs").rglob("*.ipynb") if '"#| export\\n"' in path.read_text("utf-8")]
    patterns = ("*.ipynb", "guides/*.ipynb", "images/*", "_quarto.yml")
    sources = [path for pattern in patterns for path in (ROOT / "nbs").glob(pattern)]
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted({*public, *sources, *PAGES}))).hexdigest()


def modules(root):
    return {path.relative_to(root): path.read_text("utf-8") for path in (root / "fastai_mpt").rglob("*.py")}


def test_the_package_is_what_the_notebooks_export(tmp_path):
    pytest.importorskip("nbdev")
    shutil.copytree(ROOT / "nbs", tmp_path / "nbs")
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    subprocess.run([Path(sys.executable).with_name("nbdev-export")], check=True)
    assert modules(tmp_path) == modules(ROOT), "run `make export`"


def test_the_docs_are_current():
    assert (ROOT / "docs" / ".sources").read_text().strip() == fingerprint(), "run `make docs`"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_pictures_exist_and_no_local_path_shows(page):
    text = page.read_text("utf-8")
    prose = re.sub(r"(?s)```.*?```", "", text)
    targets = re.findall(r"\]\(([^)#\s]+)", prose) + re.findall(r'(?:src|href)="([^"#]+)', prose)
    assert [target for target in targets if "://" not in target and not (page.parent / target).exists()] == []
    assert "site-packages" not in text and "ipykernel_" not in text and "__main__.R" not in text


def test_the_readme_links_to_every_page():
    assert [page for page in PAGES[1:] if page.relative_to(ROOT).as_posix() not in PAGES[0].read_text("utf-8")] == []


if __name__ == "__main__":
    print(fingerprint())
