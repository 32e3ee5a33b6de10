"""The request, the config that it resolves to, and the traits of the settings."""

import pytest

import raypipe
from raypipe.config import Devices, Trait, keys_with, load_config
from raypipe.config.fields import StoredLabels
from raypipe.config.resolved import resolve

BASE = {"model": "gpt2", "task": "causal_lm", "data.train": "book.txt"}


@pytest.mark.parametrize(
    ("settings", "device", "has_bf16", "expected"),
    [
        ({}, "cpu", True, ("gloo", "fp32")),
        ({}, "cuda", True, ("nccl", "bf16")),
        ({}, "cuda", False, ("nccl", "fp32")),
        ({"gpus_per_stage": 0.5, "precision": "fp16"}, "cuda", True, ("gloo", "fp16")),
        ({"transport": "ray"}, "cuda", True, ("ray", "bf16")),
    ],
)
def test_resolving_decides_what_the_request_left_open(settings, device, has_bf16, expected):
    request = load_config(BASE | settings | {"replicas": 2})
    resolved = resolve(request, Devices.of(request, device, stages=3), has_bf16)
    assert (resolved.transport, resolved.precision) == expected
    assert (resolved.device, resolved.stages, resolved.workers) == (device, 3, 6)
    assert request == load_config(BASE | settings | {"replicas": 2})


def test_a_changed_config_is_validated_again():
    config = load_config(BASE)
    with pytest.raises(raypipe.ConfigError, match="agg=9 is more than batch=8"):
        config.with_changes(agg=9)
    with pytest.raises(raypipe.ConfigError, match="stages=None is not valid"):
        resolve(config, Devices.of(config, "cpu", 2)).with_changes(stages=None)


def test_the_classes_that_a_run_stored_stay_as_they_are_through_later_changes():
    data = load_config(BASE).data.with_changes(labels=StoredLabels(["crane", " kite", "crane"]))
    assert data.with_changes(max_length=8).model_dump(mode="json")["labels"] == ["crane", " kite", "crane"]
    with pytest.raises(raypipe.ConfigError, match="lists crane twice"):
        load_config(BASE | {"data.labels": ["crane", "kite", "crane"]})


def test_a_resumed_run_may_change_every_setting_that_it_could_in_the_first_release():
    # From OPERATIONAL in raypipe/results/folder.py at commit ba2e14d. The names of trials depend on this set too.
    released = {"stages", "replicas", "cuts", "placement", "segments", "schedule", "recompute", "transport", "memory"}
    released |= {"gpus_per_stage", "cpus_per_stage", "hardware.tflops", "hardware.link", "retries", "freeze_timeout"}
    released |= {"step_timeout", "checkpoint.minutes", "out", "trace", "log_gap", "data.workers"}
    assert released <= set(keys_with(Trait.OPERATIONAL))
    assert not {"alg", "batch", "agg", "seed", "device", "checkpoint.every"} & set(keys_with(Trait.OPERATIONAL))


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("data.encoding=Windows-1251", "cp1251"),
        ("data.encoding=1252", "cp1252"),
        ("data.encoding=auto", None),
        ("data.delimiter=tab", "\t"),
        ("data.delimiter=\\t", "\t"),
        ("data.delimiter=|", "|"),
        ("data.delimiter=,", ","),
        ("data.delimiter=auto", None),
    ],
)
def test_an_encoding_or_a_delimiter_is_taken_as_people_write_it(override, expected):
    assert load_config(BASE, [override]).get(override.partition("=")[0]) == expected


@pytest.mark.parametrize(
    ("override", "fix"),
    [
        ("data.encoding=klingon", "such as utf-8"),
        ("data.encoding=base64", "such as utf-8"),
        ("data.delimiter=::", "one character"),
        ('data.delimiter="', "other than a quote"),
    ],
)
def test_an_unusable_encoding_or_delimiter_is_refused(override, fix):
    with pytest.raises(raypipe.ConfigError, match=fix):
        load_config(BASE, [override])
