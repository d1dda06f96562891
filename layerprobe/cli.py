"""The command line: arguments in, one study called, a folder out. Heavy imports wait until a command runs."""

import logging
import os
import re
import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import platformdirs
import typer
from typer import Argument, Option

import layerprobe as lp
from layerprobe.errors import InputError
lazy from layerprobe.analysis.jobs import capture_examples, sweep_examples
lazy from layerprobe.data.samples import CITIES
lazy from layerprobe.hooks.store import Store
lazy from layerprobe.workers import is_main

DEMO_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
cache = typer.Typer(no_args_is_help=True, help="List or clear stored activations.")
app.add_typer(cache, name="cache")


class ProbeKind(StrEnum):
    logistic = "logistic"
    mass_mean = "mass_mean"


File = Annotated[Path, Argument(help="A CSV, TSV, JSON, JSON Lines, Parquet or xlsx file.")]
Out = Annotated[Path, Option(help="The folder for the report, figures and tables.")]
TextColumn = Annotated[str | None, Option(help="The text column, if it is not obvious.")]
Limit = Annotated[int | None, Option(min=1, help="Use a seeded sample of this many rows.")]
Seed = Annotated[int, Option(min=0, help="Fixes samples, splits and draws.")]
Bins = Annotated[int, Option(min=1, max=1000, help="Confidence bins for ECE.")]
Sheet = Annotated[str | None, Option(help="The worksheet, if a workbook has several.")]
Encoding = Annotated[str | None, Option(help="The file's encoding, if not UTF-8.")]

QuestionColumn = Annotated[str | None, Option(help="The question column, if it is not obvious.")]
OptionColumns = Annotated[str | None, Option(help="The option columns, with commas between.")]
AnswerColumn = Annotated[str | None, Option(help="The column of right answers, if it is not obvious.")]
AnswerAs = Annotated[str | None, Option(help="letter, text, from0 or from1, if it is not obvious.")]
Shots = Annotated[Path | None, Option(help="A file of solved questions to show first.")]
ShotCount = Annotated[int | None, Option(min=1, help="How many of them; by default 5.")]
MaxNewTokens = Annotated[int, Option(min=1, help="The most tokens in a free answer.")]
ResponseColumn = Annotated[str | None, Option(help="A column of answers that are already generated.")]
VerdictColumn = Annotated[str | None, Option(help="A column of their verdicts.")]

ModelName = Annotated[str, Option(help="A Hugging Face name, or a model or adapter folder.")]
Revision = Annotated[str | None, Option(help="A branch, tag or commit on the hub.")]
Dtype = Annotated[str | None, Option(help="float32 (a CPU's default), bfloat16 or float16.")]
Device = Annotated[str | None, Option(help="Such as cpu, cuda:1 or mps; by default the best present.")]
DeviceMap = Annotated[str | None, Option(help="'auto' spreads a large model over several devices.")]
Trust = Annotated[bool, Option("--trust-remote-code", help="Run the model's own Python code.")]

Site = Annotated[str, Option(help="resid_pre, resid_mid, resid_post, attn_out, mlp_out, z or ln_final.")]
Layers = Annotated[str | None, Option(help="Such as 0,4,8-15; by default all.")]
Position = Annotated[str, Option(help="last, first, mean or a token index.")]
Template = Annotated[str | None, Option(help="A prompt that holds {text}.")]
Chat = Annotated[bool, Option("--chat", help="Send each text as a user's turn in the chat template.")]
MaxLength = Annotated[int | None, Option(min=1, help="The most tokens in a text, if below the model's limit.")]
Truncate = Annotated[bool, Option("--truncate", help="Cut over-long texts instead of refusing them.")]
StoreFolder = Annotated[
    Path | None, Option(envvar="LAYERPROBE_STORE", help="Where work is kept; by default your cache folder.")
]
NoStore = Annotated[bool, Option("--no-store", help="Keep nothing on disk but the result.")]


@app.callback(invoke_without_command=True)
def common(version: Annotated[bool, Option("--version", help="Show the version.")] = False) -> None:
    """At which layer does a language model know something, and can its confidence be trusted?"""
    if version:
        print(f"layerprobe {lp.__version__}")
        raise typer.Exit


@app.command()
def demo(
    out: Out = Path("layerprobe-demo"),
    model: ModelName = DEMO_MODEL,
    limit: Limit = None,
    store: StoreFolder = None,
    no_store: NoStore = False,
) -> None:
    """Sweep 1,500 bundled statements on which country a city is in."""
    sweep(CITIES, model, out, group="city", sample_k=True, limit=limit, store=store, no_store=no_store)


@app.command()
def sweep(
    file: File,
    model: ModelName,
    out: Out,
    text: TextColumn = None,
    label: Annotated[str | None, Option(help="The label column, if it is not obvious.")] = None,
    group: Annotated[str | None, Option(help="A column whose equal values are never split apart.")] = None,
    split: Annotated[str | None, Option(help="A column of 'train' and 'test', for your own split.")] = None,
    folds: Annotated[int | None, Option(help="Outer folds, so that every row is tested.")] = None,
    test_size: Annotated[float, Option(help="The share of rows held out.")] = 0.25,
    probe: ProbeKind = ProbeKind.logistic,
    sample_k: Annotated[bool, Option("--sample-k", help="Also probe k units, drawn at five temperatures.")] = False,
    k: Annotated[int, Option(min=1, help="How many units --sample-k draws.")] = 32,
    controls: Annotated[bool, Option(help="The shuffled, majority and words controls.")] = True,
    bins: Bins = 10,
    equal_mass: Annotated[bool, Option("--equal-mass", help="Bins of equal count, not width.")] = False,
    site: Site = "resid_post",
    layers: Layers = None,
    position: Position = "last",
    template: Template = None,
    chat: Chat = False,
    max_length: MaxLength = None,
    truncate: Truncate = False,
    store: StoreFolder = None,
    no_store: NoStore = False,
    limit: Limit = None,
    seed: Seed = 0,
    sheet: Sheet = None,
    encoding: Encoding = None,
    revision: Revision = None,
    dtype: Dtype = None,
    device: Device = None,
    device_map: DeviceMap = None,
    trust_remote_code: Trust = False,
) -> None:
    """Fit a probe at every layer; report accuracy and calibration."""
    given = locals()
    examples = lp.read_examples(file, label=label, group=group, split=split, text=text, **_reading(given))
    capturing = _capturing(given)
    fitting = _picked(given, "folds test_size controls bins equal_mass device seed")
    fitting |= {"probe": probe.value, "sample_k": lp.SampleK(k) if sample_k else None}
    with lp.distributed():
        result = sweep_examples(examples, out, _loading(given), capturing, fitting)
        _say(f"{result.summary()}\nReport: {out / 'report.html'}")


@app.command()
def capture(
    file: File,
    model: ModelName,
    text: TextColumn = None,
    site: Annotated[str, Option(help="One or more sites, with commas between.")] = "resid_post",
    layers: Layers = None,
    position: Position = "last",
    template: Template = None,
    chat: Chat = False,
    max_length: MaxLength = None,
    truncate: Truncate = False,
    store: StoreFolder = None,
    limit: Limit = None,
    seed: Seed = 0,
    sheet: Sheet = None,
    encoding: Encoding = None,
    revision: Revision = None,
    dtype: Dtype = None,
    device: Device = None,
    device_map: DeviceMap = None,
    trust_remote_code: Trust = False,
) -> None:
    """Store activations now, for sweeps later."""
    given = locals()
    examples = lp.read_examples(file, text=text, labelled=False, **_reading(given))
    capturing = _capturing(given) | {"site": [name.strip() for name in site.split(",")]}
    with lp.distributed():
        _say(f"Stored {capture_examples(examples, _loading(given), capturing)} in {capturing['store']}")


@app.command()
def routing(
    file: File,
    model: ModelName,
    out: Out,
    layers: Annotated[str | None, Option(help="Such as 1,12 or 8-15; by default all that have experts.")] = None,
    together: Annotated[bool, Option("--together", help="Sample in all these layers at once.")] = False,
    temperatures: Annotated[str, Option(help="With commas between; 0 is top_k.")] = "0.3,0.7,1.0,1.5,2.0",
    random_k: Annotated[bool, Option("--random-k", help="Add the control that draws experts uniformly.")] = False,
    repeats: Annotated[int, Option(min=1, help="Runs with new draws, which give the bands.")] = 3,
    mc_samples: Annotated[int, Option(min=1, help="Passes whose probabilities are averaged in each run.")] = 1,
    score: Annotated[str, Option(help="text, letter, or vocabulary (letters against all tokens).")] = "text",
    shots: Shots = None,
    n_shots: ShotCount = None,
    chat: Annotated[bool | None, Option(help="Use the chat template; by default only for letters.")] = None,
    question: QuestionColumn = None,
    options: OptionColumns = None,
    answer: AnswerColumn = None,
    answer_as: AnswerAs = None,
    bins: Bins = 10,
    store: StoreFolder = None,
    no_store: NoStore = False,
    limit: Limit = None,
    seed: Seed = 0,
    sheet: Sheet = None,
    encoding: Encoding = None,
    revision: Revision = None,
    dtype: Dtype = None,
    device: Device = None,
    device_map: DeviceMap = None,
    trust_remote_code: Trust = False,
) -> None:
    """Sample a mixture-of-experts model's experts, a layer at a time; report accuracy and calibration."""
    given = locals()
    columns = _question_columns(given)
    questions = lp.read_questions(file, **columns, **_reading(given))
    study: dict[str, Any] = _picked(given, "together random_k repeats mc_samples score chat bins seed") | {
        "layers": _layers(layers),
        "temperatures": _numbers(temperatures),
        "shots": shots and lp.read_questions(shots, **columns, limit=n_shots or 5, seed=seed, encoding=encoding),
    }
    _run("routing", questions, study, given)


@app.command()
def confidence(
    files: Annotated[list[Path], Argument(help="One or more files of questions.")],
    model: ModelName,
    out: Out,
    format: Annotated[str | None, Option(help="mc or open; by default mc if there are options.")] = None,
    methods: Annotated[
        str, Option(help="With commas between. There are also lora and lora_prompt.")
    ] = "logits,verbal,zero_shot,sampling,probe,layer_probe",
    sizes: Annotated[str | None, Option(help="Numbers of training questions, such as 100,1000.")] = None,
    repeats: Annotated[int | None, Option(min=1, help="Fits with other seeds; by default 3 with --sizes.")] = None,
    test: Annotated[list[Path] | None, Option(help="Test on this file, not on a quarter of the others.")] = None,
    validation_size: Annotated[int | None, Option(min=1, help="Questions that fit the temperatures.")] = None,
    lora_epochs: Annotated[float, Option(help="Passes over the training questions, for the LoRA methods.")] = 1,
    score: Annotated[str, Option(help="Multiple choice by option text or by letter.")] = "text",
    shots: Shots = None,
    n_shots: ShotCount = None,
    chat: Annotated[bool | None, Option(help="Use the chat template; by default except for option texts.")] = None,
    max_new_tokens: MaxNewTokens = 30,
    samples: Annotated[int, Option(min=1, help="How many answers the sampling method draws.")] = 10,
    question: QuestionColumn = None,
    options: OptionColumns = None,
    answer: AnswerColumn = None,
    answer_as: AnswerAs = None,
    response: ResponseColumn = None,
    correct: VerdictColumn = None,
    bins: Bins = 10,
    store: StoreFolder = None,
    no_store: NoStore = False,
    limit: Limit = None,
    seed: Seed = 0,
    sheet: Sheet = None,
    encoding: Encoding = None,
    revision: Revision = None,
    dtype: Dtype = None,
    device: Device = None,
    device_map: DeviceMap = None,
    trust_remote_code: Trust = False,
) -> None:
    """Compare ways to tell whether the model's own answer is right."""
    given = locals()
    columns = _question_columns(given) | _picked(given, "format seed sheet encoding")
    reading = columns | _picked(given, "response correct limit")
    quiz = lp.read_quiz(files, **reading)
    study = _picked(given, "repeats validation_size score chat max_new_tokens samples bins seed")
    study |= {
        "test": lp.read_quiz(test, **reading) if test else None,
        "sizes": sizes and [int(size) if size.is_integer() else size for size in _numbers(sizes)],
        "shots": shots and lp.read_quiz(shots, **columns, limit=n_shots or 5),
    }
    tuned = {kind.name: kind(lora_epochs) for kind in (lp.Lora, lp.LoraPrompt)}
    study["methods"] = [tuned.get(name, name) for name in methods.replace(" ", "").split(",")]
    _run("confidence", quiz, study, given)


@app.command()
def pathways(
    files: Annotated[list[Path], Argument(help="Files of open questions, each a data set of its own.")],
    model: ModelName,
    out: Out,
    subject: Annotated[str | None, Option(help="The column of each question's subject.")] = None,
    property: Annotated[str | None, Option(help="The column of what is asked about the subject.")] = None,
    template: Annotated[
        list[str] | None, Option(help="A form such as 'Who wrote {subject}?'. May be repeated.")
    ] = None,
    site: Annotated[str, Option(help="resid_pre, resid_mid, resid_post, attn_out, mlp_out or z.")] = "mlp_out",
    layers: Layers = None,
    draws: Annotated[int, Option(min=1, help="Donors, and random knockouts, for each sample.")] = 5,
    zero_pattern: Annotated[bool, Option("--zero-pattern", help="Knock out after the softmax, not before.")] = False,
    shots: Shots = None,
    n_shots: ShotCount = None,
    chat: Annotated[bool | None, Option(help="Use the chat template; by default if there is one.")] = None,
    max_new_tokens: MaxNewTokens = 30,
    question: QuestionColumn = None,
    options: OptionColumns = None,
    answer: AnswerColumn = None,
    answer_as: AnswerAs = None,
    response: ResponseColumn = None,
    correct: VerdictColumn = None,
    store: StoreFolder = None,
    no_store: NoStore = False,
    limit: Limit = None,
    seed: Seed = 0,
    sheet: Sheet = None,
    encoding: Encoding = None,
    revision: Revision = None,
    dtype: Dtype = None,
    device: Device = None,
    device_map: DeviceMap = None,
    trust_remote_code: Trust = False,
) -> None:
    """Trace whether the signal that an answer is wrong comes from the question or from the answer."""
    given = locals()
    columns: dict[str, Any] = _question_columns(given) | _picked(given, "seed sheet encoding") | {"format": "open"}
    names = [file.stem for file in files] if len({file.stem for file in files}) == len(files) else map(str, files)
    quizzes = [lp.read_quiz(file, **columns, **_picked(given, "response correct limit")) for file in files]
    study = _picked(given, "subject property template site draws zero_pattern chat max_new_tokens seed") | {
        "layers": _layers(layers),
        "shots": shots and lp.read_quiz(shots, **columns, limit=n_shots or 5),
    }
    _run("pathways", dict(zip(names, quizzes, strict=True)), study, given)


@cache.command("list")
def list_cache(store: StoreFolder = None) -> None:
    """Show what is stored for each model."""
    shelves = Store(_store(store)).shelves()
    print(f"{len(shelves)} stored model(s) in {_store(store)}")
    for shelf in shelves:
        about, size = shelf.manifest() or {}, sum(path.stat().st_size for path in shelf.files())
        print(f"{size / 1e6:10,.1f} MB  {shelf.folder.name[:8]}  {about.get('model')} ({about.get('dtype')})")


@cache.command("clear")
def clear_cache(
    store: StoreFolder = None, model: Annotated[str | None, Option(help="Only this model's, by name.")] = None
) -> None:
    """Delete what layerprobe stored, and nothing else."""
    shelves = [s for s in Store(_store(store)).shelves() if model in (None, (s.manifest() or {}).get("model"))]
    for shelf in shelves:
        shelf.clear()
    print(f"Cleared {len(shelves)} stored model(s) from {_store(store)}")


def main() -> None:
    if not sys.stderr.isatty():  # a log file has no use for the bar that shows each weight loading
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    logging.basicConfig(format="%(message)s")
    logging.getLogger("layerprobe").setLevel(logging.INFO)
    try:
        app()
    except InputError as error:
        sys.exit(f"Error: {error}")


def _run(study: str, data: Any, settings: dict[str, Any], given: dict[str, Any]) -> None:
    with lp.distributed():
        getattr(lp, f"{study.title()}Result").check_folder(given["out"])
        model, store = (
            lp.load_model(**_loading(given), lazy=True),
            None if given["no_store"] else _store(given["store"]),
        )
        result = getattr(lp, study)(model, data, **settings, store=store)
        _say(f"{result.summary()}\nReport: {result.save(given['out'])}")


def _picked(given: dict[str, Any], names: str) -> dict[str, Any]:
    return {name: given[name] for name in names.split()}


def _reading(given: dict[str, Any]) -> dict[str, Any]:
    return _picked(given, "limit seed sheet encoding")


def _question_columns(given: dict[str, Any]) -> dict[str, Any]:
    if given["n_shots"] and not given["shots"]:
        raise InputError("--n-shots needs a file to take them from. Add --shots FILE.")
    return _picked(given, "question answer answer_as") | {"options": given["options"] and given["options"].split(",")}


def _loading(given: dict[str, Any]) -> dict[str, Any]:
    return {"source": given["model"]} | _picked(given, "revision dtype device device_map trust_remote_code")


def _capturing(given: dict[str, Any]) -> dict[str, Any]:
    position = given["position"]
    return _picked(given, "site template chat max_length truncate") | {
        "layers": _layers(given["layers"]),
        "position": int(position) if re.fullmatch(r"-?\d+", position) else position,
        "store": None if given.get("no_store") else _store(given["store"]),
    }


def _store(folder: Path | None) -> Path:
    return folder or platformdirs.user_cache_path("layerprobe")


def _layers(text: str | None) -> list[int] | None:
    if text is None:
        return None
    parts = [re.fullmatch(r"\s*(-?\d{1,4})(?:-(\d{1,4}))?\s*", part) for part in text.split(",")]
    spans = [range(int(part[1]), int(part[2] or part[1]) + 1) if part else range(0) for part in parts]
    if not all(spans):
        raise InputError(f"Cannot read the layers {text!r}. Write numbers and rising ranges, such as 0,4,8-15.")
    return [layer for span in spans for layer in span]


def _numbers(text: str) -> list[float]:
    try:
        return [float(part) for part in text.split(",")]
    except ValueError:
        raise InputError(f"Cannot read the numbers {text!r}. Write them with commas between, as in 0.3,1.0.") from None


def _say(message: str) -> None:
    if is_main():
        print(message)
