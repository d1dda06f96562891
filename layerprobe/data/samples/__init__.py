"""Small bundled data sets. README.md in this folder says how they were made."""

from pathlib import Path

from layerprobe.data.examples import Examples, read_examples
from layerprobe.data.questions import Questions, read_questions
from layerprobe.data.quiz import Quiz, read_quiz

CITIES = Path(__file__).with_name("cities.csv")


def cities(limit: int | None = None, seed: int = 0) -> Examples:
    """1,500 true and false statements on which country a large city is in, grouped by city."""
    return read_examples(CITIES, text="statement", label="label", group="city", limit=limit, seed=seed)


def city_questions(limit: int | None = None, seed: int = 0) -> Questions:
    """300 four-way questions on which country a large city is in."""
    return read_questions(CITIES.with_name("city_questions.csv"), limit=limit, seed=seed)


def city_facts(limit: int | None = None, seed: int = 0) -> Quiz:
    """1,200 open questions on which country a large city is in, with the city as their subject."""
    return read_quiz(CITIES.with_name("city_facts.csv"), limit=limit, seed=seed)


def city_latitudes(limit: int | None = None, seed: int = 0) -> Examples:
    """The names of 1,200 large cities, labelled with their latitude in degrees."""
    return read_examples(CITIES.with_name("city_latitudes.csv"), text="city", label="latitude", limit=limit, seed=seed)
