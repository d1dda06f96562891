"""The code in the docs and the notebooks runs, on tiny models and small samples."""

import json
import re
import runpy
import shlex
import shutil
import zlib
from pathlib import Path

import pandas as pd
import pytest
import tiny
from test_words import line

import layerprobe as lp
from layerprobe.data.samples import CITIES
from layerprobe.data.tables import Table
from layerprobe.hooks.checkpoint import Checkpoint

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
SHORTER = {
    "grounding": "--steps 5 --seeds 1 --limit 200 --lens-steps 1",
    "lens": "--lens-steps 2",
    "routing": "--limit 10",
}


@pytest.fixture(scope="module")
def stand_ins(tmp_path_factory):
    folder, tokenizer = tmp_path_factory.mktemp("models"), tiny.tokenizer()
    llama = tiny.module(num_hidden_layers=2, max_position_embeddings=1024)
    llama.resize_token_embeddings(tiny.VOCABULARY + tokenizer.add_tokens([" i", " ii"]))  # the verdicts of zero_shot
    llama.save_pretrained(folder / "llama"), tokenizer.save_pretrained(folder / "llama")
    granite = tiny.saved(folder / "granite", "granitemoe", num_hidden_layers=24, num_local_experts=4)
    return {"granite": granite, "bert": tiny.saved(folder / "bert", "bert"), "": folder / "llama"}


@pytest.fixture
def small(stand_ins, tmp_path, monkeypatch):
    """A random model is never right, so answers are graded by a coin, and no error rate is promised."""
    start, sample, estimator = Checkpoint.__init__, Table.sample, lp.ConfidenceResult.estimator

    def stand_in(self, name, *rest, **more):
        start(
            self,
            name if Path(name).exists() else str(next(stand_ins[k] for k in stand_ins if k in name)),
            *rest,
            **more,
        )

    monkeypatch.setattr(Checkpoint, "__init__", stand_in)
    monkeypatch.setattr(lp.Probe, "steps", 100)
    monkeypatch.setattr(lp.ConfidenceResult, "estimator", lambda *own, target_error: estimator(*own, target_error=0.99))
    monkeypatch.setattr(
        Table, "sample", lambda self, limit, *rest, **more: sample(self, min(limit or 280, 280), *rest, **more)
    )
    monkeypatch.setattr(
        "layerprobe.analysis.confidence.answers.matches", lambda *given: zlib.crc32(repr(given).encode()) % 2 == 0
    )
    monkeypatch.setattr("layerprobe.analysis.result.rendered", lambda *_, **__: b"")  # other tests render them
    shutil.copytree(ROOT / "docs/results", tmp_path / "docs/results")
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")


def write_inputs():
    table = pd.read_csv(CITIES)[:80]
    for name in ("data", "cities", "texts", "new"):
        table.to_csv(f"{name}.csv")
    table.assign(label=table.label.astype(int)).to_csv("reviews.csv")
    questions = pd.read_csv(CITIES.with_name("city_questions.csv"))[:40]
    questions.to_csv("questions.csv")
    pairs = pd.DataFrame(table.statement.to_numpy().reshape(-1, 2), columns=["good", "bad"])
    for name, rows in {
        "questions": questions,
        "trivia": pd.read_csv(CITIES.with_name("city_facts.csv")),
        "pairs": pairs,
    }.items():
        rows.to_json(f"{name}.jsonl", orient="records", lines=True)
    trees = (
        "\n".join(line(str(n), own, str(n % 2)) for n, own in enumerate(text.split(), 1)) for text in table.statement
    )
    Path("treebank.conllu").write_text("\n\n".join(trees))
    for step in (1, 2):
        tiny.saved(f"trainer-output/checkpoint-{step}")


def blocks(page):
    return re.findall(r"^```(python|sh)\n(.*?)^```", page.read_text(), re.M | re.S)


@pytest.mark.parametrize("page", list(filter(blocks, PAGES)), ids=lambda page: page.name)
def test_a_page(page, cli, small):
    write_inputs()
    names, ran = {}, 0
    for language, code in blocks(page):
        if language == "python":
            exec(code, names)
            ran += 1
        for words in (
            shlex.split(own, comments=True) for own in code.replace("\\\n", "").splitlines() if language == "sh"
        ):
            if words[:1] == ["layerprobe"]:
                status, said = cli(*words[1:], *SHORTER.get(words[1], "").split())
                assert status == 0, said
                ran += 1
    assert ran


@pytest.mark.parametrize("notebook", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)
def test_a_notebook(notebook, monkeypatch, small):
    for name in ("TQDM_DISABLE", "HF_HUB_DISABLE_PROGRESS_BARS"):  # so that they are put back afterwards
        monkeypatch.setenv(name, "1")
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda *_, **__: None)
    names, cells = {}, [own for own in json.loads(notebook.read_text())["cells"] if own["cell_type"] == "code"]
    for cell in cells:
        exec("".join(cell["source"]), names)
    assert all(cell["execution_count"] for cell in cells), "run `make notebooks`"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", own.lower()).replace(" ", "-") for own in headings], anchor


def test_the_reference_is_that_of_the_docstrings():
    script = runpy.run_path(str(ROOT / "scripts/make_reference.py"))
    assert script["page"]() == script["PAGE"].read_text(), "run scripts/make_reference.py"
    assert all(f"## {name}\n" in script["page"]() for name in ("sweep", lp.score.__name__, "SweepResult"))
