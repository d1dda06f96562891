"""The commands that put questions to a model."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import layerprobe as lp
from layerprobe.cli.options import (
    Bins,
    Layers,
    Loading,
    Out,
    Reading,
    Seed,
    Settings,
    Store,
    by_name,
    numbers,
    picked,
    reported,
)
from layerprobe.errors import InputError

MaxNewTokens = Annotated[int, Option(min=1, help="The most tokens in a free answer.")]


def _columns(
    reading: Reading,
    question: Annotated[str | None, Option(help="The question column, if it is not obvious.")] = None,
    options: Annotated[str | None, Option(help="The option columns, with commas between.")] = None,
    answer: Annotated[str | None, Option(help="The column of right answers, if it is not obvious.")] = None,
    answer_as: Annotated[str | None, Option(help="letter, text, from0 or from1, if it is not obvious.")] = None,
) -> Settings:
    return reading | picked(locals(), "question answer answer_as") | {"options": options and options.split(",")}


Columns = Annotated[Settings, _columns]


def _shots(
    columns: Columns,
    shots: Annotated[Path | None, Option(help="A file of solved questions to show first.")] = None,
    n_shots: Annotated[int | None, Option(min=1, help="How many of them; by default 5.")] = None,
) -> Settings:
    if n_shots and not shots:
        raise InputError("--n-shots needs a file to take them from. Add --shots FILE.")
    return columns | {"source": shots, "limit": n_shots or 5, "sheet": None} if shots else {}


def _brought(
    response: Annotated[str | None, Option(help="A column of answers that are already generated.")] = None,
    correct: Annotated[str | None, Option(help="A column of their verdicts.")] = None,
) -> Settings:
    return locals()


Shots = Annotated[Settings, _shots]
Brought = Annotated[Settings, _brought]


def routing(
    file: Annotated[Path, Argument(help="A file of multiple-choice questions.")],
    out: Out,
    *,
    layers: Layers,
    together: Annotated[bool, Option("--together", help="Sample in all these layers at once.")] = False,
    temperatures: Annotated[str, Option(help="With commas between; 0 is top_k.")] = "0.3,0.7,1.0,1.5,2.0",
    random_k: Annotated[bool, Option("--random-k", help="Add the control that draws experts uniformly.")] = False,
    repeats: Annotated[int, Option(min=1, help="Runs with new draws, which give the bands.")] = 3,
    mc_samples: Annotated[int, Option(min=1, help="Passes whose probabilities are averaged in each run.")] = 1,
    score: Annotated[str, Option(help="text, letter, or vocabulary (letters against all tokens).")] = "text",
    chat: Annotated[bool | None, Option(help="Use the chat template; by default only for letters.")] = None,
    bins: Bins = 10,
    seed: Seed = 0,
    columns: Columns,
    shots: Shots,
    store: Store,
    loading: Loading,
) -> str:
    """Sample a mixture-of-experts model's experts, a layer at a time; report accuracy and calibration."""
    study = picked(locals(), "layers together random_k repeats mc_samples score chat bins seed store")
    study |= {"temperatures": numbers(temperatures), "shots": lp.read_questions(**shots) if shots else None}
    questions = lp.read_questions(file, **columns)
    lp.RoutingResult.check_folder(out)
    return reported(lp.routing(lp.load_model(**loading), questions, **study), out)


def confidence(
    files: Annotated[list[Path], Argument(help="One or more files of questions.")],
    out: Out,
    *,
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
    chat: Annotated[bool | None, Option(help="Use the chat template; by default except for option texts.")] = None,
    max_new_tokens: MaxNewTokens = 30,
    samples: Annotated[int, Option(min=1, help="How many answers the sampling method draws.")] = 10,
    bins: Bins = 10,
    seed: Seed = 0,
    columns: Columns,
    brought: Brought,
    shots: Shots,
    store: Store,
    loading: Loading,
) -> str:
    """Compare ways to tell whether the model's own answer is right."""
    study = picked(locals(), "repeats validation_size score chat max_new_tokens samples bins seed store")
    quiz = lp.read_quiz(files, format=format, **columns, **brought)
    tuned = {kind.name: kind(lora_epochs) for kind in (lp.Lora, lp.LoraPrompt)}
    study |= {
        "methods": [tuned.get(name, name) for name in methods.replace(" ", "").split(",")],
        "test": lp.read_quiz(test, format=format, **columns, **brought) if test else None,
        "sizes": sizes and [int(size) if size.is_integer() else size for size in numbers(sizes)],
        "shots": lp.read_quiz(format=format, **shots) if shots else None,
    }
    lp.ConfidenceResult.check_folder(out)
    return reported(lp.confidence(lp.load_model(**loading), quiz, **study), out)


def pathways(
    files: Annotated[list[Path], Argument(help="Files of open questions, each a data set of its own.")],
    out: Out,
    *,
    subject: Annotated[str | None, Option(help="The column of each question's subject.")] = None,
    property: Annotated[str | None, Option(help="The column of what is asked about the subject.")] = None,
    template: Annotated[
        list[str] | None, Option(help="A form such as 'Who wrote {subject}?'. May be repeated.")
    ] = None,
    site: Annotated[str, Option(help="resid_pre, resid_mid, resid_post, attn_out, mlp_out or z.")] = "mlp_out",
    layers: Layers,
    draws: Annotated[int, Option(min=1, help="Donors, and random knockouts, for each sample.")] = 5,
    zero_pattern: Annotated[bool, Option("--zero-pattern", help="Knock out after the softmax, not before.")] = False,
    chat: Annotated[bool | None, Option(help="Use the chat template; by default if there is one.")] = None,
    max_new_tokens: MaxNewTokens = 30,
    seed: Seed = 0,
    columns: Columns,
    brought: Brought,
    shots: Shots,
    store: Store,
    loading: Loading,
) -> str:
    """Trace whether the signal that an answer is wrong comes from the question or from the answer."""
    study = picked(locals(), "subject property template site layers draws zero_pattern chat max_new_tokens seed store")
    study["shots"] = lp.read_quiz(format="open", **shots) if shots else None
    quizzes = {name: lp.read_quiz(file, format="open", **columns, **brought) for name, file in by_name(files).items()}
    lp.PathwaysResult.check_folder(out)
    return reported(lp.pathways(lp.load_model(**loading), quizzes, **study), out)


COMMANDS = (routing, confidence, pathways)
