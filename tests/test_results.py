"""The output folder: what it holds, how it reopens, and that users' text stays text."""

import csv
import errno
import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from matplotlib import rcParams
from matplotlib.figure import Figure
from matplotlib.text import Text

import layerprobe as lp

CLASSES = ["=1+1", "$\\nope$ and $5", "<script>alert(1)</script>"]
ODD = ["=SUM(A1)", "+1", "-2", "@x", "'quoted", " =1", "\tx", "NA", "007", 'a,"b"\nc', "<script>alert(2)</script>"]


def swept(classes=CLASSES, **options):
    chance = np.random.default_rng(0)
    codes = np.arange(132) % len(classes)
    acts = chance.normal(size=(3, 132, 12)) + np.arange(3)[:, None, None] * np.eye(12)[codes]
    texts = ODD + [f"<img src=x onerror={row}>" for row in range(132 - len(ODD))]
    return lp.sweep(acts, [classes[code] for code in codes], texts=texts, **options), acts


@pytest.fixture(scope="module")
def result():
    return swept(sample_k=lp.SampleK(k=3, draws=2))[0]


@pytest.fixture(scope="module")
def saved(result, tmp_path_factory):
    return result.save(tmp_path_factory.mktemp("result") / "out").parent


def test_the_folder_holds_what_the_docs_say(saved):
    figures = {f"{name}.{kind}" for name in ("layers", "reliability", "projection") for kind in ("png", "pdf")}
    tables = {f"{name}.csv" for name in ("metrics", "predictions", "examples", "fits")}
    assert {path.name for path in saved.iterdir()} == figures | tables | {
        "report.html",
        "run.json",
        "arrays.safetensors",
    }
    assert list(pd.read_csv(saved / "metrics.csv")) == ["variant", "layer", "metric", "value", "low", "high"]
    assert json.loads((saved / "run.json").read_text())["libraries"]["torch"]


@pytest.mark.parametrize("classes", [CLASSES, [False, True], [-1, 3], [0.5, 2.0], ["007", "NA"]])
def test_a_result_reopens_exactly(classes, tmp_path):
    result, acts = swept(classes)
    again = lp.load_result(result.save(tmp_path).parent)
    for name in ("table", "predictions", "examples", "fits"):
        pd.testing.assert_frame_equal(getattr(again, name), getattr(result, name), check_exact=True)
    assert again.examples.text.tolist()[: len(ODD)] == ODD
    assert again.summary() == result.summary()
    assert again.probe().classes_.tolist() == sorted(classes)
    assert np.array_equal(again.probe().predict_proba(acts[2]), result.probe().predict_proba(acts[2]))


def test_the_main_figure_needs_only_the_metrics_and_the_record(result, saved, tmp_path):
    for name in ("metrics.csv", "run.json"):
        shutil.copy(saved / name, tmp_path)
    again = lp.load_result(tmp_path)
    for ax, metric in zip(again.plot().axes, ("accuracy", "ece"), strict=True):
        lines = {line.get_label(): line for line in ax.lines}
        assert lines["all layers top_k"].get_linestyle() == "--"
        for variant in ("probe", "top_k", "sample_k (T=0.3)", "sample_k (T=2.0)"):
            wanted = result.table[(result.table.variant == variant) & (result.table.metric == metric)]
            assert lines[variant].get_xydata().tolist() == wanted[["layer", "value"]].to_numpy().tolist()
    assert "<img" in again._repr_html_()
    with pytest.raises(lp.InputError, match=r"without its predictions\.csv"):
        again.plot_reliability()


def test_a_figure_keeps_its_size_and_fits_a_papers_column(result, monkeypatch):
    monkeypatch.setitem(rcParams, "figure.figsize", (3.3, 5))
    assert result.plot().get_figwidth() == next(result.pictures())[1].get_figwidth() == 7.2
    figure = result.plot(figure=Figure((3.3, 5)))
    figure.draw_without_rendering()
    upper, lower = (ax.get_position() for ax in figure.axes)
    assert figure.get_size_inches().tolist() == [3.3, 5] and upper.y0 > lower.y1
    assert figure.legends[0].get_window_extent().width <= figure.bbox.width


def test_reliability_points_add_up_to_the_ece(result):
    diagram, sizes = result.plot_reliability(1).axes
    (confidence, accuracy), counts = diagram.lines[1].get_data(), sizes.lines[0].get_ydata()
    wanted = result.table.query("variant == 'probe' and layer == 1 and metric == 'ece'").value.item()
    assert np.average(abs(confidence - accuracy), weights=counts) == pytest.approx(wanted)


def test_the_projection_is_principal_components():
    result, acts = swept()
    standardised = (acts[2] - acts[2].mean(0)) / acts[2].std(0)
    wanted = standardised @ np.linalg.svd(standardised).Vh[:2].T
    np.testing.assert_allclose(abs(result.arrays["projection"][2]), abs(wanted), atol=1e-3)


def test_models_are_overlaid_by_relative_depth(result):
    shallow = lp.sweep(np.random.default_rng(0).normal(size=(2, 60, 4)), [0, 1] * 30)
    lines = lp.plot_models({"deep": result, "_shallow": shallow}).axes[0].lines
    assert [list(line.get_xdata()) for line in lines] == [[0, 0.5, 1], [0, 1]]


def test_text_stays_text(result, saved):
    for page in ((saved / "report.html").read_text(), result._repr_html_()):
        assert "<script" not in page
        assert "<img src=x" not in page
    assert "&lt;img src=x" in (saved / "report.html").read_text()
    figure = result.plot_projection()
    figure.canvas.draw()  # "\nope" would raise, were it taken for mathematics
    assert set(CLASSES) <= {text.get_text() for text in figure.findobj(Text)}
    for name in ("examples.csv", "predictions.csv"):
        with (saved / name).open(newline="") as file:
            assert not [cell for row in csv.reader(file) for cell in row if cell.lstrip().startswith(tuple("=+-@"))]


def test_saving_replaces_our_files_and_keeps_the_users(result, saved, tmp_path):
    out = shutil.copytree(saved, tmp_path / "out")
    (out / "notes.txt").write_text("mine")
    lp.load_result(saved).save(out)
    assert (out / "notes.txt").read_text() == "mine"
    (tmp_path / "metrics.csv").write_text("mine")
    with pytest.raises(lp.InputError, match="did not write"):
        result.save(tmp_path)
    assert (tmp_path / "metrics.csv").read_text() == "mine"


def test_a_failed_save_leaves_the_earlier_result(saved, tmp_path, monkeypatch):
    out, write = shutil.copytree(saved, tmp_path / "out"), Path.write_bytes
    before = {path: path.read_bytes() for path in out.iterdir()}

    def until_full(path, content):
        if path.name == "report.html":
            raise OSError(errno.ENOSPC, "No space left on device")
        write(path, content)

    monkeypatch.setattr(Path, "write_bytes", until_full)
    for folder in (out, tmp_path / "new"):
        with pytest.raises(lp.InputError, match="No space"):
            swept([0, 1])[0].save(folder)
    assert {path: path.read_bytes() for path in out.iterdir()} == before
    assert list(tmp_path.iterdir()) == [out]


def test_version_1_still_opens(tmp_path):
    folder = shutil.copytree(Path(__file__).with_name("fixtures") / "sweep-v1", tmp_path / "old")
    old = lp.load_result(folder)
    assert old.best_layer == 1
    assert old.probe().predict([[3, 0], [-3, 0]]).tolist() == ["=yes", "no"]
    assert len(list(old.pictures())) == 3
    (folder / "run.json").write_text(json.dumps(old.run | {"version": 2}))
    with pytest.raises(lp.InputError, match="newer layerprobe"):
        lp.load_result(folder)
