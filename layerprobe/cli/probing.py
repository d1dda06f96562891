"""The commands that fit probes on labelled texts."""

import re
from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import layerprobe as lp
from layerprobe.cli.options import (
    Bins,
    Device,
    Layers,
    Limit,
    Loading,
    ModelName,
    Out,
    Placing,
    Reading,
    Seed,
    Settings,
    Store,
    by_name,
    picked,
    reported,
    store_folder,
)
from layerprobe.errors import InputError
lazy from layerprobe.analysis.sweep.jobs import captured, sweep_examples

DEMO_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"

File = Annotated[Path, Argument(help="A CSV, TSV, JSON, JSON Lines, Parquet, xlsx or CoNLL-U file.")]
TextColumn = Annotated[str | None, Option(help="The text column, if it is not obvious.")]
SpanColumns = Annotated[str | None, Option(help="The two columns of a span of each text, such as start,stop.")]
TestSize = Annotated[float, Option(help="The share of rows held out.")]
Template = Annotated[str | None, Option(help="A prompt that holds {text}.")]
Chat = Annotated[bool, Option("--chat", help="Send each text as a user's turn in the chat template.")]
Truncate = Annotated[bool, Option("--truncate", help="Cut over-long texts instead of refusing them.")]


class ProbeKind(StrEnum):
    logistic = "logistic"
    mass_mean = "mass_mean"
    ridge = "ridge"


class Parts(StrEnum):
    head = "head"
    position = "position"


Probe = Annotated[ProbeKind, Option(help="ridge is for labels that are amounts.")]


def _labelled(
    reading: Reading,
    text: TextColumn = None,
    label: Annotated[str | None, Option(help="The label column, if it is not obvious.")] = None,
    group: Annotated[str | None, Option(help="A column whose equal values are never split apart.")] = None,
    split: Annotated[str | None, Option(help="A column of 'train' and 'test', for your own split.")] = None,
    test: Annotated[Path | None, Option(help="A second file, which holds the test rows.")] = None,
    span: SpanColumns = None,
) -> Settings:
    return reading | picked(locals(), "text label group split test span")


def _capturing(
    layers: Layers,
    site: Annotated[
        str, Option(help="resid_pre, resid_mid, resid_post, attn_out, mlp_out, z or ln_final.")
    ] = "resid_post",
    position: Annotated[
        str, Option(help="last, first, mean or a token index; for words, among their tokens.")
    ] = "last",
    template: Template = None,
    chat: Chat = False,
    max_length: Annotated[int | None, Option(min=1, help="The most tokens in a text, if below the limit.")] = None,
    truncate: Truncate = False,
) -> Settings:
    return locals() | {"position": int(position) if re.fullmatch(r"-?\d+", position) else position}


Labelled = Annotated[Settings, _labelled]
Capturing = Annotated[Settings, _capturing]


def demo(
    *, out: Out = Path("layerprobe-demo"), model: ModelName = DEMO_MODEL, limit: Limit = None, store: Store
) -> str:
    """Sweep 1,500 bundled statements on which country a city is in."""
    lp.SweepResult.check_folder(out)
    loading = {"source": model, "lazy": True}
    return reported(sweep_examples(lp.cities(limit), loading, {"store": store}, {"sample_k": lp.SampleK()}), out)


def sweep(
    file: File,
    out: Out,
    *,
    columns: Labelled,
    folds: Annotated[int | None, Option(help="Outer folds, so that every row is tested.")] = None,
    test_size: TestSize = 0.25,
    probe: Probe = ProbeKind.logistic,
    balanced: Annotated[bool, Option("--balanced", help="Give each class the same weight in the loss.")] = False,
    mlp: Annotated[bool, Option("--mlp", help="Add a probe with a hidden layer.")] = False,
    selectivity: Annotated[bool, Option("--selectivity", help="Add the control task, for labels of words.")] = False,
    mdl: Annotated[bool, Option("--mdl", help="Add the labels' description length.")] = False,
    random_weights: Annotated[bool, Option("--random-weights", help="Add the same model, untrained.")] = False,
    sample_k: Annotated[bool, Option("--sample-k", help="Also probe k units, drawn at five temperatures.")] = False,
    k: Annotated[int, Option(min=1, help="How many units --sample-k draws.")] = 32,
    controls: Annotated[bool, Option(help="The shuffled, majority and words controls.")] = True,
    bins: Bins = 10,
    equal_mass: Annotated[bool, Option("--equal-mass", help="Bins of equal count, not width.")] = False,
    seed: Seed = 0,
    device: Device = None,
    capturing: Capturing,
    store: Store,
    loading: Loading,
) -> str:
    """Fit a probe at every layer; report accuracy and calibration."""
    fitting = picked(locals(), "folds test_size mlp selectivity mdl controls bins equal_mass device seed")
    fitting["class_weight"] = "balanced" if balanced else None
    fitting |= {"probe": probe.value, "sample_k": lp.SampleK(k) if sample_k else None}
    examples = lp.read_examples(file, **columns)
    lp.SweepResult.check_folder(out)
    return reported(sweep_examples(examples, loading, capturing | {"store": store}, fitting, random_weights), out)


def capture(
    file: File,
    *,
    text: TextColumn = None,
    span: SpanColumns = None,
    reading: Reading,
    capturing: Capturing,
    store: Annotated[Path, store_folder],
    loading: Loading,
) -> str:
    """Store activations now, for sweeps later. --site takes several, with commas between."""
    examples = lp.read_examples(file, text=text, span=span, labelled=False, **reading)
    capturing |= {"site": capturing["site"].replace(" ", "").split(","), "store": store}
    return f"Stored {captured([examples], loading, capturing, None)[0]} in {store}"


def transfer(
    files: Annotated[list[Path], Argument(help="One or more files of labelled texts, each a data set.")],
    out: Out,
    *,
    columns: Labelled,
    test_size: TestSize = 0.25,
    probe: Probe = ProbeKind.logistic,
    seed: Seed = 0,
    device: Device = None,
    capturing: Capturing,
    store: Store,
    loading: Loading,
) -> str:
    """Test each data set's probe on the others, and each layer's probe on the other layers."""
    fitting: Settings = picked(locals(), "test_size seed device") | {"probe": probe.value}
    if columns["test"] and len(files) > 1:
        raise InputError("--test would give every data set the same test rows. List that file with the others instead.")
    sets = {name: lp.read_examples(file, **columns) for name, file in by_name(files).items()}
    lp.TransferResult.check_folder(out)
    pairs = zip(
        captured(list(sets.values()), loading, capturing | {"store": store}, fitting), sets.values(), strict=True
    )
    return reported(lp.transfer(dict(zip(sets, pairs, strict=True)), **fitting), out)


def locate(
    file: File,
    out: Out,
    *,
    by: Annotated[Parts, Option(help="A probe on each head, or at each of the last few positions.")] = Parts.head,
    last: Annotated[int, Option(min=1, max=256, help="How many positions, from the end.")] = 6,
    columns: Labelled,
    test_size: TestSize = 0.25,
    probe: Probe = ProbeKind.logistic,
    seed: Seed = 0,
    device: Device = None,
    capturing: Capturing,
    store: Store,
    loading: Loading,
) -> str:
    """Draw a layer-by-head or layer-by-position heat map."""
    fitting: Settings = picked(locals(), "test_size seed device") | {"probe": probe.value}
    capturing |= {"store": store} | ({"site": "z"} if by == Parts.head else {"position": range(-last, 0)})
    examples = lp.read_examples(file, **columns)
    lp.LocateResult.check_folder(out)
    return reported(lp.locate(captured([examples], loading, capturing, fitting)[0], examples, **fitting), out)


def intervene(
    file: File,
    out: Out,
    *,
    option: Annotated[
        list[str] | None, Option(help="LABEL=WORD: the model's answer for a label. One for each.")
    ] = None,
    template: Template = None,
    chat: Chat = False,
    position: Annotated[str, Option(help="last edits the last token; mean edits all.")] = "last",
    layers: Layers,
    strength: Annotated[float, Option(help="Steering adds this many times the difference of class means.")] = 1,
    test_size: TestSize = 0.25,
    seed: Seed = 0,
    columns: Labelled,
    store: Store,
    loading: Loading,
) -> str:
    """Erase and steer the concept at each layer, and measure the model's own answers."""
    study = picked(locals(), "template chat position layers strength test_size seed store")
    examples, options = lp.read_examples(file, **columns), dict(own.partition("=")[::2] for own in option or ())
    lp.InterveneResult.check_folder(out)
    return reported(lp.intervene(lp.load_model(**loading), examples, options or None, **study), out)


def score(
    probe_dir: Annotated[Path, Argument(help="A sweep's output folder.")],
    file: File,
    out: Out,
    *,
    text: TextColumn = None,
    label: Annotated[str | None, Option(help="A column of labels, to see how well the probe does here.")] = None,
    span: SpanColumns = None,
    model: Annotated[str | None, Option(help="Where the probe's model is now, if it has moved.")] = None,
    highlight: Annotated[int, Option(min=0, max=1000, help="How many texts the report colours by token.")] = 10,
    truncate: Truncate = False,
    reading: Reading,
    placing: Placing,
) -> str:
    """Give a saved probe's calibrated probabilities for new texts."""
    examples = lp.read_examples(file, text=text, label=label, span=span, labelled=False, **reading)
    lp.ScoreResult.check_folder(out)
    with examples.as_in_source():
        return reported(
            lp.score(probe_dir, examples, model=model, highlight=highlight, truncate=truncate, **placing), out
        )


def compare(folders: Annotated[list[Path], Argument(help="Two or more sweeps' output folders.")], out: Out) -> str:
    """Overlay sweeps of the same examples, and test each best layer against the first's."""
    return reported(lp.compare(by_name(folders)), out)


COMMANDS = (demo, sweep, capture, compare, score, transfer, locate, intervene)
