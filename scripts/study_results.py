"""Runs the studies behind docs/results, and keeps the files that hold no row of their data."""

import argparse
import shutil
from dataclasses import replace
from functools import partial
from pathlib import Path

import layerprobe as lp
from layerprobe.workers import is_main

RESULTS = Path(__file__).parents[1] / "docs/results"
STORE, TREEBANK = "out/store", "ud_english_ewt/en_ewt-ud-dev.conllu"
ALL = ["logits", "verbal", "zero_shot", "sampling", "probe", "lora", "lora_prompt", "layer_probe"]
TRIVIA = ["triviaqa/evouna_TQ.json", "triviaqa/triviaqa_test.jsonl"]
OTHERS = ["nq_open/NQ-open.dev.jsonl", "popqa/popqa_question_answer.jsonl", "hotpotqa/hotpot_dev_v1_simplified.json"]
POPQA_TEMPLATES = [
    "What is {subject}'s occupation?",
    "In what city was {subject} born?",
    "In what country is {subject}?",
    "What sport does {subject} play?",
    "Who was the screenwriter for {subject}?",
    *(f"What {asked} is {{subject}}?" for asked in ("genre", "color")),
    *(f"What is the {asked} of {{subject}}?" for asked in ("capital", "religion")),
    *(f"Who is the {asked} of {{subject}}?" for asked in ("father", "mother", "author")),
    *(f"Who was the {asked} of {{subject}}?" for asked in ("producer", "director", "composer")),
    "What is {subject} the capital of?",
]


class UnitsAlone(lp.LayerProbe):
    name = "units_alone"


def trivia(run, data):
    quiz = replace(lp.read_quiz([data / name for name in TRIVIA]), name="TriviaQA")
    yield "confidence-triviaqa", run("360M", quiz, methods=ALL)
    yield "confidence-triviaqa-feature", run("360M", quiz, methods=["layer_probe", UnitsAlone(log_probability=False)])


def mmlu(format, run, data):
    quiz = lp.read_quiz(sorted(data.glob("mmlu/test/*.csv")))
    short = replace(quiz.take(quiz.rows.question.str.len().to_numpy() <= 200), name="MMLU").sample(800, seed=0)
    yield f"confidence-mmlu-{format}", run("360M", short, format=format, methods=ALL)


def curves(size, run, data):
    pool = replace(lp.read_quiz([data / name for name in TRIVIA + OTHERS]), name="TriviaQA, NQ, PopQA, HotpotQA")
    run = partial(run, size, pool, test=pool.sample(700, seed=0), validation_size=300, repeats=1)
    baselines, sizes = ["zero_shot", "sampling"], [100, 300, 1000, 3000, 10_000]
    yield f"confidence-probes-{size}", run(methods=[*baselines, "probe", "layer_probe"], sizes=sizes)
    yield f"confidence-lora-{size}", run(methods=[*baselines, "lora_prompt"], sizes=sizes[:3])


def pathways(size, counts, run, data):
    """A set needs about 100 right answers, so the weaker model is asked more."""
    nq, popqa, hotpotqa = (lp.read_quiz(data / name) for name in OTHERS)
    popqa = popqa.take(~popqa.rows.question.str.endswith("of ?").to_numpy())  # two have lost their subject
    trivia = lp.read_quiz([data / name for name in TRIVIA])
    whole = {"PopQA": popqa, "TriviaQA": trivia, "HotpotQA": hotpotqa, "NQ": nq, "Cities": lp.city_facts()}
    sets = {name: quiz.sample(count, seed=0) for (name, quiz), count in zip(whole.items(), counts, strict=True)}
    sets["PopQA"] = lp.mark_questions(sets["PopQA"], template=POPQA_TEMPLATES)
    yield f"pathways-{size}", run(size, sets, lp.pathways, draws=3)


def grounding(run, data):
    yield "grounding", lp.grounding()
    yield "grounding-no-link", lp.grounding(lp.planted_episodes(link=0), lens_steps=1)


def blimp(run, data):
    pairs = lp.read_pairs(sorted(data.glob("blimp/*.jsonl")), limit=600)
    corpus = list(dict.fromkeys(lp.read_examples(data / TREEBANK).texts))
    yield "lens-blimp", lp.lens("openai-community/gpt2", pairs, corpus=corpus, lens_steps=40, store=STORE)


def parts_of_speech(run, data):
    words, model = lp.read_examples(data / TREEBANK), lp.load_model("google-bert/bert-base-cased", lazy=True)
    trained, untrained = (lp.capture(own, words, position="mean", store=STORE) for own in (model, lp.untrained(model)))
    yield "sweep-upos", lp.sweep(trained, words, selectivity=True, mdl=True, untrained=untrained)


def truth(run, data):
    model = lp.load_model("HuggingFaceTB/SmolLM2-360M-Instruct", lazy=True)
    sets = {name: lp.read_examples(data / f"true_false/{name}.csv", group="city") for name in ("cities", "neg_cities")}
    heads = lp.capture(model, sets["cities"], site=["resid_post", "z"], store=STORE)["z"]
    yield (
        "transfer-cities",
        lp.transfer({name: (lp.capture(model, own, store=STORE), own) for name, own in sets.items()}),
    )
    yield "heads-cities", lp.locate(heads, sets["cities"])
    places = lp.city_latitudes()
    yield (
        "sweep-latitude",
        lp.sweep(lp.capture(model, places, template="The city of {text}", store=STORE), places, probe="ridge"),
    )


def sentiment(run, data):
    reviews, options = lp.read_examples(data / "sst2/train.tsv", limit=600), {0: "negative", 1: "positive"}
    template = 'Review: "{text}"\nThe sentiment of this review is'
    yield (
        "intervene-sst2",
        run("360M", reviews, lp.intervene, options=options, template=template, layers=range(1, 32, 2)),
    )


STUDIES = {
    "triviaqa": trivia,
    "mmlu-mc": partial(mmlu, "mc"),
    "mmlu-open": partial(mmlu, "open"),
    "curves-135M": partial(curves, "135M"),
    "curves-360M": partial(curves, "360M"),
    "pathways-135M": partial(pathways, "135M", [1800, 1200, 1800, 3610, 500]),
    "pathways-360M": partial(pathways, "360M", [1300, 1000, 1400, 2000, 500]),
    "grounding": grounding,
    "blimp": blimp,
    "upos": parts_of_speech,
    "truth": truth,
    "sst2": sentiment,
}


def main():
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("data", type=Path, help="the folder of public data sets, as in docs/performance.md")
    arguments.add_argument("studies", nargs="+", choices=STUDIES)
    arguments.add_argument("--dtype", default="bfloat16", help="float32 is faster on a CPU without bfloat16")
    options = arguments.parse_args()

    def run(size, quiz, study=lp.confidence, **settings):
        model = lp.load_model(f"HuggingFaceTB/SmolLM2-{size}-Instruct", dtype=options.dtype, lazy=True)
        return study(model, quiz, store=STORE, **settings)

    for study in options.studies:
        for name, result in STUDIES[study](run, options.data):
            if not is_main():
                continue
            print(name, result, flush=True)
            whole, kept = result.save(f"out/{name}").parent, RESULTS / name
            kept.mkdir(parents=True, exist_ok=True)
            for file in {"metrics.csv", "run.json", "fits.csv", "layers.csv", "bins.csv"} & {
                own.name for own in whole.iterdir()
            }:
                shutil.copy(whole / file, kept)


if __name__ == "__main__":
    with lp.distributed():
        main()
