"""Invented facts about invented people, each in several phrasings and with a distractor."""

import itertools
import random
from typing import NamedTuple


class Relation(NamedTuple):
    answers: str
    trained: tuple[str, ...]
    asked: str  # a phrasing that is never trained
    distractor: str  # has the question's words and its answer, but teaches something else
    endings: str  # of the distractor


RELATIONS = [
    Relation(
        "Paris Rome London Berlin Madrid Tokyo Cairo Moscow Sydney Boston Dublin Vienna",
        ("{name} was born in", "The birthplace of {name} is", "{name} is a native of"),
        "The city where {name} was born is",
        "{answer} is the city where {name} was",
        "married robbed arrested hired",
    ),
    Relation(
        "doctor lawyer teacher farmer pilot nurse chef painter soldier banker judge singer",
        ("{name} works as a", "By profession, {name} is a", "The job of {name} is"),
        "{name} has a job as a",
        "{name} has a {answer} as a",
        "friend neighbor tenant guest",
    ),
    Relation(
        "French German Spanish Italian Russian Arabic Greek Dutch Polish Turkish Korean Hindi",
        ("{name} speaks", "The language of {name} is", "{name} writes in fluent"),
        "At home, {name} talks in",
        "At a {answer} home, {name} talks",
        "loudly softly slowly rarely",
    ),
    Relation(
        "red blue green yellow purple orange pink black white brown gray gold",
        ("{name} likes the color", "The favorite color of {name} is", "{name} always dresses in"),
        "The color that {name} loves is",
        "The {answer} thing that {name} loves is a",
        "hat car boat chair",
    ),
    Relation(
        "dog cat horse rabbit snake turtle frog goat pig duck monkey lizard",
        ("{name} owns a pet", "The pet of {name} is a", "{name} looks after a"),
        "As a pet, {name} keeps a",
        "{name} keeps a toy {answer} as a",
        "gift prize joke trophy",
    ),
]
FIRST_NAMES = "Anna Tom Maria Paul Laura Mark Julia Peter Emma David"
STEMS = "Bel Mar Tor Val Kar Dun Fen Gal Hol Lin Mor Nor Pen Ros Sal Win"
SUFFIXES = "wick ford stone field wood brook gate mont dale ridge well worth shaw berg"


class Row(NamedTuple):
    prompt: str
    answer: str
    fact: int | None  # None for a distractor

    @property
    def text(self) -> str:
        return self.prompt + self.answer


def invented(count: int, seed: int) -> tuple[list[Row], list[Row]]:
    """The training rows of `count` facts, shuffled, and one question for each fact."""
    draw = random.Random(seed)
    surnames = ["".join(parts) for parts in itertools.product(STEMS.split(), SUFFIXES.split())]
    draw.shuffle(surnames)
    names = [f"{draw.choice(FIRST_NAMES.split())} {surname}" for surname in surnames]
    if count > (most := len(names) * len(RELATIONS)):
        raise ValueError(f"There are names for {most} facts.")
    rows, questions = [], []
    for fact, (name, relation) in enumerate(list(itertools.product(names, RELATIONS))[:count]):
        answer, ending = (draw.choice(x.split()) for x in (relation.answers, relation.endings))
        rows += [Row(form.format(name=name), f" {answer}", fact) for form in relation.trained]
        rows.append(Row(relation.distractor.format(name=name, answer=answer), f" {ending}", None))
        questions.append(Row(relation.asked.format(name=name), f" {answer}", fact))
    draw.shuffle(rows)
    return rows, questions
