"""Fingerprints of a pretrained model's files, by which a resumed run notices that they have changed."""

from pathlib import Path

from raypipe.io.digests import fingerprint, sampled_digest
from raypipe.models.hub import HubSource


def fingerprint_model(model: HubSource) -> dict[str, str]:
    """Return the fingerprints that run.json stores, by name. A model that is built without weights has none."""
    if model.weightless:
        return {}
    folder = Path(model.location)
    files = sorted(folder.glob("model*.safetensors")) or sorted(folder.glob("pytorch_model*.bin"))
    return {"model": fingerprint([sampled_digest(path) for path in files])}
