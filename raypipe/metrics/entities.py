"""Finding the entities that a sentence's tags mark, and scoring them as the CoNLL shared tasks do."""

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

OUTSIDE = "O"
"""The tag of a word that belongs to no entity."""

_PREFIXED_TAG = re.compile(r"([BIESLU])(?:[-_](.+))?")
_USUAL_PREFIXES = ("B-", "I-", "B_", "I_")
_BEGINNING = "BSU"
_ENDING = "ESLU"


class Entity(NamedTuple):
    """A run of words."""

    type: str
    start: int
    """The index of its first word."""
    end: int
    """The index after its last word."""


def marks_entities(tags: Iterable[str]) -> bool:
    """Return whether a set of tags marks entities, and does not give each word a class, as parts of speech do."""
    return any(tag == OUTSIDE or tag.startswith(_USUAL_PREFIXES) for tag in tags)


def find_odd_tags(tags: Sequence[str]) -> list[str]:
    """Return the tags with no prefix, apart from O, if most have one. Those are likely to be mistakes."""
    odd_tags = [tag for tag in tags if tag != OUTSIDE and not _PREFIXED_TAG.fullmatch(tag)]
    prefixed_count = sum(tag.startswith(_USUAL_PREFIXES) for tag in tags)
    return odd_tags if prefixed_count > len(odd_tags) else []


def find_entities(tags: Sequence[str]) -> list[Entity]:
    """Return the entities of a sentence in IOB1, IOB2, IOE, IOBES or BILOU. A tag with no prefix counts as an I.

    No sequence of tags is invalid: an I that has nothing to continue begins an entity.
    """
    entities: list[Entity] = []
    is_open = False
    for index, tag in enumerate(tags):
        if tag == OUTSIDE:
            is_open = False
            continue
        match = _PREFIXED_TAG.fullmatch(tag)
        prefix, entity_type = (match[1], match[2] or "") if match else ("I", tag)
        if is_open and prefix not in _BEGINNING and entities[-1].type == entity_type:
            entities[-1] = entities[-1]._replace(end=index + 1)
        else:
            entities.append(Entity(entity_type, index, index + 1))
        is_open = prefix not in _ENDING
    return entities


def compute_entity_metrics(
    predictions: Sequence[Sequence[str]], references: Sequence[Sequence[str]]
) -> dict[str, float]:
    """Return `entity_precision`, `entity_recall` and `f1`. An entity is right if its type and both its ends are."""
    predicted_count = 0
    actual_count = 0
    correct_count = 0
    for predicted_tags, actual_tags in zip(predictions, references, strict=True):
        predicted = set(find_entities(predicted_tags))
        actual = set(find_entities(actual_tags))
        predicted_count += len(predicted)
        actual_count += len(actual)
        correct_count += len(predicted & actual)
    return {
        "entity_precision": 100 * correct_count / max(predicted_count, 1),
        "entity_recall": 100 * correct_count / max(actual_count, 1),
        "f1": 200 * correct_count / max(predicted_count + actual_count, 1),
    }
