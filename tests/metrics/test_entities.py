"""Entities are found and scored as seqeval does in its default mode."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from raypipe.metrics.entities import compute_entity_metrics, find_entities, marks_entities


@pytest.mark.parametrize(
    "tags",
    [
        "I-a I-a B-a O I-b I-a",
        "B-a I-a B-a O B-b B-a",
        "I-a E-a I-a O I-b I-a",
        "B-a E-a S-a O S-b S-a",
        "B-a L-a U-a O U-b U-a",
        "B_a I_a B_a O b a",
    ],
)
def test_every_scheme_marks_the_same_entities(tags):
    assert find_entities(tags.split()) == [("a", 0, 2), ("a", 2, 3), ("b", 4, 5), ("a", 5, 6)]


def test_parts_of_speech_mark_no_entities():
    assert not marks_entities(["NOUN", "IN", "S", "LABEL_0"])
    assert marks_entities(["O", "PER"]) and marks_entities(["B-NP", "I-NP"])


def test_an_entity_needs_its_type_and_both_its_ends():
    actual = [["O", "O", "O", "B-MISC", "I-MISC", "I-MISC", "O"], ["B-PER", "I-PER", "O"], ["I-PER"]]
    predicted = [["O", "O", "B-MISC", "I-MISC", "I-MISC", "I-MISC", "O"], ["B-PER", "I-PER", "B-LOC"], ["B-ORG"]]
    # From precision_score, recall_score and f1_score of seqeval 1.2.2.
    expected = {"entity_precision": 25.0, "entity_recall": 33.333333, "f1": 28.571429}
    assert compute_entity_metrics(predicted, actual) == pytest.approx(expected)
    assert set(compute_entity_metrics([["O"]], [["O"]]).values()) == {0}


TAG = st.sampled_from(["O", "O", *(f"{prefix}-{name}" for prefix in "BIES" for name in ("a", "b-c"))])


@pytest.mark.extended
@given(st.lists(st.lists(st.tuples(TAG, TAG), min_size=1, max_size=12), min_size=1, max_size=4))
def test_any_tags_score_as_in_seqeval(sentences):
    seqeval = pytest.importorskip("seqeval.metrics")
    actual = [[tag for tag, _ in pairs] for pairs in sentences]
    predicted = [[tag for _, tag in pairs] for pairs in sentences]
    scores = (seqeval.precision_score, seqeval.recall_score, seqeval.f1_score)
    expected = [100 * score(actual, predicted, zero_division=0) for score in scores]
    assert list(compute_entity_metrics(predicted, actual).values()) == pytest.approx(expected)
