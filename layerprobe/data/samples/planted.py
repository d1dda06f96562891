"""A corpus in which speech names its scene's noun with a known probability."""

from itertools import product

import numpy as np

from layerprobe.data.episodes import MIN_NOUNS, Episode, Episodes, Trials
from layerprobe.data.tables import MAX_ROWS
from layerprobe.errors import InputError, check_counts

NOUNS = """
    cup door spoon shoe apple chair bag dog hat car sock bed plate key cat coat brush window duck towel lamp bread
    bottle train pillow drum fork carrot boat phone blanket horse bucket pen clock soap bowl rabbit ladder egg kite
    basket scarf truck mirror lemon bell glove candle frog rope bench cheese whistle sponge tiger broom pear jacket
    stone hammer feather curtain onion wagon button flute pig ribbon shovel mug leaf sled comb turtle crayon napkin
    pumpkin tent goat kettle marble wallet plum helmet rug snail jar trumpet peach shell stool owl needle tray grape
    sweater fence puzzle noodle
""".split()  # noqa: SIM905
_SCENES = """
    picks up,points at,reaches for,drops,walks over to,holds,looks at,puts down,shakes,turns towards,touches,
    stands next to,pushes,leans over,finds,taps on,sits down by,uncovers,carries,moves away from
"""
_SPEECH = """
    look at,can i have,where is,i want,here is,give me,do you see,that is,bring me,i like,who moved,show me,
    we need,is that,i found,watch,let us get,there goes,hand me,what about,you have,i can see,leave,mind,
    did you take,come and see,i lost,this is,go and fetch,tell me about
"""
_FILLERS = ["oh", "well", "now", "hey", "um", "so", "okay", "yes", "please", "wait", "hmm", "right"]
_TEST_PAIRINGS, _MOST_FILLERS = 10, 6


def planted_episodes(link: float = 0.8, count: int = 50_000, seed: int = 0, *, nouns: int = len(NOUNS)) -> Episodes:
    """Speech names the scene's noun with probability ``link``, and otherwise any noun alike. See docs/training.md."""
    check_counts(MAX_ROWS, count=count, seed=seed)
    if not 0 <= link <= 1 or nouns not in range(MIN_NOUNS, len(NOUNS) + 1):
        raise InputError(f"Got link={link} and nouns={nouns}. Give 0 to 1, and {MIN_NOUNS} to {len(NOUNS)}.")
    scenes, speech = ([(*frame.split(), "the") for frame in frames.split(",")] for frames in (_SCENES, _SPEECH))
    chance, pairings = np.random.default_rng(seed), list(product(scenes, speech))
    chance.shuffle(pairings)
    tested, trained = pairings[:_TEST_PAIRINGS], pairings[_TEST_PAIRINGS:]

    by_rank = 1 / np.arange(1, nouns + 1)
    shown = chance.choice(nouns, count, p=by_rank / by_rank.sum())
    named = np.where(chance.random(count) < link, shown, chance.integers(nouns, size=count))
    fillers, lengths = chance.choice(_FILLERS, (count, _MOST_FILLERS)), chance.integers(_MOST_FILLERS + 1, size=count)
    rows = []
    for row, pairing in enumerate(chance.integers(len(trained), size=count)):
        scene, said = trained[pairing]
        start = fillers[row, : lengths[row]].tolist()
        rows.append(Episode((*scene, NOUNS[shown[row]]), (*start, *said, NOUNS[named[row]])))

    prompts = [Episode((*scene, noun), said) for scene, said in tested for noun in NOUNS[:nouns]]
    trials = Trials(NOUNS[:nouns], prompts, np.arange(len(prompts)) % nouns, np.ones((len(prompts), nouns), bool))
    settings = {"data": "a generated corpus", "link": link, "episodes": count, "corpus_seed": seed}
    return Episodes(rows, settings, trials)
