"Turn the notebooks into the site, `docs/` and the README: make docs"

import base64
import json
import os
import re
import shutil
import subprocess
from functools import partial
from pathlib import Path

NBS, WORK, SITE, DOCS = Path("nbs"), Path("_proc"), Path("_site"), Path("docs")
REFERENCE = ["learner", *(f"ask/{name}" for name in "report compare shapes numerics batch_size doctor".split())]


def is_manual(notebook: Path) -> bool:
    "The other notebooks are pages about the code"
    is_reference = notebook.relative_to(NBS).with_suffix("").as_posix() in REFERENCE
    return is_reference or "#| default_exp" not in notebook.read_text("utf-8")


def with_stored_outputs(page: Path, notebook: Path) -> str:
    "nbdev runs each cell that imports something again, beside other notebooks, which spoils its timings"
    made, source = (json.loads(path.read_text("utf-8")) for path in (page, notebook))
    stored = {cell["id"]: cell["outputs"] for cell in source["cells"] if cell.get("outputs")}
    for cell in made["cells"]:
        if cell.get("id") in stored and "import " in "".join(cell["source"]):
            cell["outputs"] = stored[cell["id"]]
    return json.dumps(made, indent=1, ensure_ascii=False)


def prepare(notebook: Path) -> None:
    "Mend what nbdev has made of `notebook`"
    page = WORK / notebook.relative_to(NBS)
    if is_manual(notebook):
        text = with_stored_outputs(page, notebook)
    else:  # nbdev would hide the code that the page explains
        text = re.sub(r'"#\| (default_exp \S+|hide)(\\n)?"', r'"#| include: false\\n"', notebook.read_text("utf-8"))
        text = re.sub(r'"#\| exporti?\\n",', "", text)
    text = re.sub(r"__main__\.(?!py)", "", text)  # a result's class is defined in its own notebook
    page.write_text(re.sub(r'"output-file: [^"]*"', '""', text), "utf-8")  # nbdev's names end in .html


def link(page: Path, match: re.Match) -> str:
    "To a page of the manual, or else to the notebook, which GitHub shows with its outputs"
    notebook = Path(os.path.normpath(NBS / page.parent.relative_to(DOCS) / match[1]))
    target = DOCS / notebook.relative_to(NBS).with_suffix(".md") if is_manual(notebook) else notebook
    return f"]({Path(os.path.relpath(target, '.' if page.stem == 'index' else page.parent)).as_posix()})"


def picture_file(page: Path, match: re.Match) -> str:
    "GitHub shows no picture that is inside the page"
    folder = page.with_name(f"{page.stem}_files")
    folder.mkdir(exist_ok=True)
    file = folder / f"picture-{len(list(folder.glob('picture-*'))) + 1}.png"
    file.write_bytes(base64.b64decode(match[1]))
    return f"{folder.name}/{file.name}"


def tidy(page: Path) -> None:
    text = re.sub(r"\]\(([^)]+\.ipynb)\)", partial(link, page), page.read_text("utf-8"))
    text = re.sub(r"(?s)<(style|svg)\b.*?</\1>\s*", "", text)  # GitHub shows neither
    text = re.sub(r"data:image/png;base64,([\w+/=]+)", partial(picture_file, page), text)
    page.write_text(re.sub(r"(?s)``` html\n(<div.*?)```", r"\1", text), "utf-8")  # epoch tables come as source


def render(*arguments: str) -> None:
    subprocess.run(["quarto", "render", "--no-execute", "--quiet", *arguments], cwd=WORK, check=True)


def main() -> None:
    for folder in (WORK, SITE, DOCS):
        shutil.rmtree(folder, ignore_errors=True)
    subprocess.run(["nbdev-proc-nbs"], check=True)
    notebooks = sorted([*NBS.glob("*.ipynb"), *NBS.glob("[!.]*/*.ipynb")])
    for notebook in notebooks:
        prepare(notebook)
    render()
    (WORK / SITE).rename(SITE)
    manual = [notebook.relative_to(NBS).as_posix() for notebook in filter(is_manual, notebooks)]
    (WORK / "_quarto.yml").write_text(f"project:\n  output-dir: _pages\n  render: {manual}\n", "utf-8")
    render("--to", "gfm", "-M", "wrap:none")
    (WORK / "_pages").rename(DOCS)
    for page in DOCS.rglob("*.md"):
        tidy(page)
    index = DOCS / "index.md"
    Path("README.md").write_text(index.read_text("utf-8").replace("](images/", "](docs/images/"), "utf-8")
    index.unlink()


if __name__ == "__main__":
    main()
