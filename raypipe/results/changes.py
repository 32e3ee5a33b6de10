"""Comparing the fingerprints that a folder's record stores with those of the model and the data as they are now."""

from collections.abc import Mapping


def describe_change(stored: Mapping[str, str], current: Mapping[str, str]) -> str | None:
    """Return words such as "the model has changed since, in its tokenizer", or None if nothing has changed.

    A name such as "model/tokenizer" stands for a part of the model. Only the names that both sides have are compared,
    so a record of an earlier format is checked by the fingerprints of its time.
    """
    changed = [name.partition("/") for name in current if name in stored and stored[name] != current[name]]
    if not changed:
        return None
    first_subject = changed[0][0]
    text = f"the {first_subject} has changed since"
    parts = [part for subject, _, part in changed if subject == first_subject and part]
    if parts:
        text += f", in its {' and its '.join(parts)}"
    return text
