"""From a sweep file to its trials, and what is refused before any starts."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st
from ray import tune
from typer.testing import CliRunner

from raypipe.cli import app
from raypipe.sweep.space import read_search_space
from raypipe.sweep.trials import list_trials
from tests.commands import write_config

BASE = {"model": "gpt2", "task": "causal_lm", "data.train": __file__}


def trials_of(sweep, *overrides, **more):
    return list_trials(read_search_space(BASE | {"sweep": sweep} | more, overrides))


def test_a_grid_gives_each_combination_once_however_its_keys_are_written():
    sweep = {"optimizer": {"lr": ["3e-4", 0.0003, 0.001]}, "lora": {"r": tune.grid_search([2, 4])}, "seed": 7}
    found = [(trial.config.optimizer.lr, trial.config.lora.r, trial.config.seed) for trial in trials_of(sweep)]
    assert found == [(3e-4, 2, 7), (3e-4, 4, 7), (1e-3, 2, 7), (1e-3, 4, 7)]


def test_overrides_change_the_grid_and_fix_a_swept_key():
    trials = trials_of({"alg": ["gpipe", "stale"], "seed": [0, 1]}, "alg=1f1b", "sweep.seed=[5]", "sweep.batch=[4,6]")
    assert [(trial.config.alg, trial.config.seed, trial.config.batch) for trial in trials] == [
        ("1f1b", 5, 4),
        ("1f1b", 5, 6),
    ]


@given(st.integers(0, 1000), st.integers(1, 5))
def test_draws_lie_in_their_ranges_go_with_the_whole_grid_and_stay_when_there_are_more(seed, samples):
    sweep = {"seed": [0, 1], "optimizer.lr": {"loguniform": ["1e-5", 1e-2]}, "batch": {"randint": [4, 7]}}
    sweep |= {"alg": {"choice": ["gpipe", "stale"]}, "label_smoothing": tune.uniform(0.1, 0.2)}
    some, more = (trials_of(sweep, search={"seed": seed, "samples": count}) for count in (samples, samples + 1))
    assert [trial.name for trial in some] == [trial.name for trial in more[: 2 * samples]]
    assert len({trial.config.optimizer.lr for trial in more}) == samples + 1
    for first, second in zip(more[::2], more[1::2], strict=True):
        assert first.config.with_changes(seed=1) == second.config
        assert 1e-5 <= first.config.optimizer.lr <= 1e-2 and 0.1 <= first.config.label_smoothing <= 0.2
        assert first.config.batch in (4, 5, 6)


def test_loguniform_is_even_in_the_exponent():
    trials = trials_of({"optimizer.lr": {"loguniform": [1e-6, 1e-2]}}, search={"samples": 300})
    assert sum(math.log10(trial.config.optimizer.lr) for trial in trials) / 300 == pytest.approx(-4, abs=0.2)


def test_fixing_a_swept_key_chooses_among_the_same_trials():
    whole, part = trials_of({"stages": [2, 4]}), trials_of({"stages": [2, 4]}, "stages=4")
    assert [trial.name for trial in part] == [whole[1].name] != [whole[0].name]


def test_a_trial_keeps_its_identity_when_a_key_moves_into_the_grid_or_the_devices_change():
    (before,) = trials_of({"alg": ["stale"]}, seed=1, stages=2)
    after = trials_of({"alg": ["stale"], "seed": [0, 1]}, stages=4)
    assert [trial.settings_hash == before.settings_hash for trial in after] == [False, True]


@given(st.text())
def test_a_trials_name_is_one_plain_folder_name(prefix):
    (trial,) = trials_of({"data.prefix": [prefix]})
    assert (
        trial.name[0].isalnum()
        and all(letter.isalnum() or letter in "._-" for letter in trial.name)
        and len(trial.name) < 80
    )


@pytest.mark.parametrize(
    ("override", "fix"),
    [
        ("sweep.bacth=[1,2]", "Did you mean batch?"),
        ("sweep.seed=[]", "List at least one"),
        ("sweep.out=[a,b]", "Move it out of the sweep section"),
        ("sweep=[1]", "sweep is a section"),
        ("sweep.optimizer.lr={logunifrom: [1, 2]}", "Did you mean loguniform?"),
        ("sweep.optimizer.lr={loguniform: [0, 1]}", "0 < low < high"),
        ("sweep.optimizer.lr={uniform: 3}", "takes [low, high]"),
        ("sweep.agg=[11,12]", "None of the trials is possible"),
        ("search.samples=3", "sweep over seed"),
        ("search.sample=3", "Did you mean samples?"),
        ("search.parallel=0", "search.parallel=0 is not valid"),
        ("search.metric=accuracy", "Choose from: acc"),
        ("search.grace=2", "Set search.scheduler=asha"),
        ("search.scheduler=asha", "Set data.eval"),
        ("data.train=absent.txt", "Name a file, a glob or a folder"),
        ("stages=50", "Set stages to 8 or less"),
        ("out=.", "not a raypipe sweep"),
    ],
)
def test_a_bad_sweep_exits_2_with_one_message_and_writes_nothing(
    settings_for, rows, tmp_path, monkeypatch, override, fix
):
    settings = settings_for("gpt2", rows, sweep={"seed": [0, 1]})
    monkeypatch.chdir(tmp_path)
    result = CliRunner().invoke(app, ["sweep", str(write_config(tmp_path / "s.yaml", settings)), override])
    assert result.exit_code == 2
    (message,) = [line for line in result.stderr.splitlines() if line.startswith("Error")]
    assert fix in message
    assert sorted(path.name for path in tmp_path.iterdir()) == ["s.yaml", "train.jsonl"]
