"""The parts of a report that follow the sweep: a table and a plot for each swept key, and the best trial's command."""

import csv
import math
import re
import shutil
import subprocess

import matplotlib
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from typer.testing import CliRunner

import raypipe
from raypipe.cli import app
from raypipe.config import json_settings, load_config
from raypipe.report.key_axes import suits_log_axis
from raypipe.report.key_plots import draw_key_plot
from raypipe.report.key_scores import KeyScores
from raypipe.report.plotting import STYLE
from raypipe.report.swept_keys import find_swept_keys, read_settings_columns
from raypipe.report.trials import TrialSet
from raypipe.results.run_folder import RunFolder, config_of_record
from raypipe.results.sweep_tables import make_results_table, make_trial_rows
from tests.release import stored
from tests.release.interface import OLDEST_RELEASE
from tests.report.synthetic_sweep import grid, write_trials
from tests.report.test_report import Page, report

LR = "optimizer.lr"


def load(folder):
    return TrialSet.load([folder], ["alg", "batch", "agg"], [], None)


def lr_by_rank():
    """Twelve trials, of which the best is trial-7, with lr 3e-4, rank 16 and seed 1."""
    trials = grid({LR: [1e-4, 3e-4, 1e-3], "lora": [{"r": 4}, {"r": 16}], "seed": [0, 1]})
    for trial in trials:
        trial["acc"] = 80 - 5 * abs(math.log(trial[LR] / 3e-4)) + trial["lora"]["r"] / 8 + trial["seed"]
    return trials


def draw(folder, key):
    with matplotlib.rc_context(STYLE):
        return draw_key_plot(KeyScores(load(folder), key)).figure


def read_words(command):
    """Return the arguments that a shell makes of a command."""
    return subprocess.check_output(["bash", "-c", f"printf '%s\\0' {command}"]).decode().split("\0")[:-1]


def test_each_swept_key_gets_the_table_that_pandas_gives_and_stale_tables_go(tmp_path):
    folder = write_trials(tmp_path, lr_by_rank())
    (folder / "report").mkdir()
    for name in ("sweep_optimizer_eps.csv", "sweep_notes.md"):
        (folder / "report" / name).touch()
    printed = report(folder, "--plots=none")
    page = Page((folder / "report/index.html").read_text())
    results = pd.read_parquet(folder / "results.parquet")
    names = {"sweep_notes.md"}
    for key, stem in ((LR, "sweep_optimizer_lr"), ("lora.r", "sweep_lora_r")):
        table = pd.read_csv(folder / f"report/{stem}.csv", index_col=key)
        expected = results.groupby(key)["acc"].agg(acc_count="count", acc_mean="mean", acc_std="std", acc_best="max")
        expected["best_trial"] = results.set_index("trial").groupby(key)["acc"].idxmax()
        pd.testing.assert_frame_equal(table, expected)
        assert (folder / f"report/{stem}.txt").read_text() in printed.stdout
        assert f"acc by {key}" in page.texts
        names |= {f"{stem}.{extension}" for extension in ("csv", "md", "tex", "txt")}
    assert {path.name for path in (folder / "report").glob("sweep_*")} == names
    assert "Best trial: trial-7 (optimizer.lr=0.0003, lora.r=16, seed=1), with acc 83." in printed.stdout
    assert "They differ in optimizer.lr, lora.r. The summary pools them" in printed.stderr
    assert "raypipe train" not in printed.stdout  # These trials have no config.yaml.


TRIALS = st.fixed_dictionaries(
    {
        "optimizer.clip": st.sampled_from([None, 0.5, 1.0]) | st.floats(0.01, 100),
        "status": st.sampled_from(["done", "done", "done", "stopped", "failed"]),
        "score": st.floats(1, 100) | st.sampled_from([math.nan, math.inf, 50.0]),
    }
)


@settings(max_examples=12)
@given(st.lists(TRIALS, max_size=8) | st.lists(TRIALS, min_size=35, max_size=40), st.sampled_from(["acc", "ppl"]))
def test_every_trial_that_ran_is_in_the_one_row_that_holds_its_value(tmp_path_factory, trials, score):
    trials = [{"optimizer.clip": 1.0, "status": "done", "score": 1.0}, *trials]
    folder = write_trials(tmp_path_factory.mktemp("sweep"), [trial | {score: trial["score"]} for trial in trials])
    table = KeyScores(load(folder), "optimizer.clip").make_table()
    ran = pd.DataFrame(trials).query("status != 'failed'").astype({"optimizer.clip": float})
    counted = 0
    for cells in table.rows:
        row = dict(zip([column.name for column in table.columns], cells, strict=True))
        low, high = cells[0], cells[table.key_count - 1]
        members = ran[ran["optimizer.clip"].isna() if pd.isna(low) else ran["optimizer.clip"].between(low, high)]
        done = members.query("status == 'done'")["score"]
        finite = done[np.isfinite(done)]
        expected = [len(finite), finite.mean(), finite.std(), finite.max() if score == "acc" else finite.min()]
        statistics = [row[f"{score}_{name}"] for name in ("count", "mean", "std", "best")]
        assert statistics == pytest.approx(expected, nan_ok=True)
        assert (row.get("stopped", 0), row.get("no_score", 0)) == (len(members) - len(done), len(done) - len(finite))
        counted += len(members)
    assert counted == len(ran)
    assert len(table.rows) <= 13


@pytest.mark.parametrize(
    ("trials", "expected"),
    [
        ([{"alg": "gpipe", "cuts": ["a"], "out": "x"}, {"alg": "stale", "cuts": ["b"], "out": "y"}], []),
        ([{"lora": {"r": 4}, "recompute": False}, {"lora": {"r": 64}, "recompute": True}], ["lora.r"]),
        ([{"lora": None}, {"lora": {"r": 8, "alpha": 16}}], ["lora"]),
        ([{"lora": None}, {"lora": {"r": 4, "alpha": 16}}, {"lora": {"r": 8, "alpha": 16}}], ["lora.r"]),
        ([{"recompute": False, "cuts": ["a"]}, {"recompute": True, "cuts": ["b"]}], ["recompute"]),
        ([{"cuts": ["a"], "placement": [0, 1]}, {"cuts": ["a", "b"], "placement": [0, 1, 0]}], ["cuts"]),
        ([{"stages": 2, "agg": 4, "cpus_per_stage": 2}, {"stages": 4, "agg": 8, "cpus_per_stage": 1}], ["stages"]),
        ([{LR: 0.1, "cpus_per_stage": 1, "retries": 0}, {LR: 0.2, "cpus_per_stage": 2}], [LR]),
        (grid({LR: [0.1, 0.2], "cpus_per_stage": [1, 2]}), ["cpus_per_stage", LR]),
        ([{"model": "a", "data.max_length": 512}, {"model": "b", "data.max_length": 1024}], ["model"]),
        ([{LR: 0.1, "data.max_length": 512}, {LR: 0.2, "data.max_length": 1024}], ["data.max_length", LR]),
        ([{"steps": 5, "epochs": None}, {"steps": None, "epochs": 1}], ["steps"]),
        # A sweep that was stored before a setting existed has null for it.
        ([{"optimizer.no_decay": None, "lora": {}}, {"optimizer.no_decay": False, "lora": {"dora": False}}], []),
    ],
)
def test_a_key_that_only_follows_from_another_is_not_swept(tmp_path, trials, expected):
    table = make_results_table([make_trial_rows("a", tmp_path, trial, "done").result for trial in trials])
    assert find_swept_keys(read_settings_columns(table.to_pandas())) == expected


def test_a_tie_goes_to_the_lowest_loss_and_a_lone_survivor_is_named(tmp_path):
    trials = [{LR: lr, "acc": acc, "eval_loss": loss} for lr, acc, loss in [(1, 50, 0.7), (2, 50, 0.6), (3, 40, 0.1)]]
    printed = report(write_trials(tmp_path / "tie", trials), "--plots=none").stdout
    assert "Best trial: trial-1 (optimizer.lr=2), with acc 50. Of the 2 trials with that score" in printed
    trials = [{LR: 1e30, "status": "failed"}, {LR: 1, "acc": 50}]
    assert "Best trial: trial-1" in report(write_trials(tmp_path / "failed", trials), "--plots=none").stdout


def test_an_operational_key_that_was_drawn_at_random_is_swept(tmp_path):
    trials = [{LR: 0.1, "stages": 2, "acc": 1}, {LR: 0.2, "stages": 4, "acc": 2}]
    assert load(write_trials(tmp_path, trials, swept=[LR, "stages"])).swept_keys == ["stages", LR]


def test_an_axis_is_logarithmic_where_that_spreads_the_values():
    rng = np.random.default_rng(0)
    for values in ([1e-4, 3e-4, 1e-3], [4, 8, 16, 64], [4, 8, 16], [1e-5, 1e-3], sorted(10 ** rng.uniform(-5, -3, 50))):
        assert suits_log_axis(values), values
    for values in ([0, 0.01, 0.1, 1], [-1, 1, 100], [1, 2, 3, 4, 5], [2, 3], [7], sorted(rng.uniform(0, 1, 50))):
        assert not suits_log_axis(values), values


def test_the_plot_shows_every_trial_and_marks_those_that_are_in_no_mean(tmp_path):
    trials = lr_by_rank()
    trials[0]["status"] = "stopped"
    trials[1]["acc"] = math.nan
    figure = draw(write_trials(tmp_path, trials), LR)
    (ax,) = figure.axes
    assert ax.get_xscale() == "log"
    filled, hollow = set(), set()
    for points in ax.collections:
        if isinstance(points, matplotlib.collections.PathCollection):
            (filled if len(points.get_facecolors()) else hollow).update(map(tuple, points.get_offsets().tolist()))
    expected = [(trial[LR], trial["acc"]) for trial in trials]
    assert hollow == {expected[0], expected[7]}  # The best trial has a ring.
    assert [x for x, _ in filled - set(expected)] == [1e-4]  # The cross, at the edge.
    assert set(expected[2:]) <= filled
    labels = [text.get_text() for text in figure.legends[0].texts]
    assert labels == ["lora.r=4", "lora.r=16", "mean", "best trial", "stopped early", "no finite score"]


@pytest.mark.parametrize("name", ["my sweep", pytest.param("it's $HOME=`a`\n\x1b!", marks=pytest.mark.extended)])
def test_the_printed_command_gives_train_the_best_trials_settings_and_a_new_folder(name, tmp_path, monkeypatch):
    restored, _ = stored.restore(OLDEST_RELEASE, "sweeps/finished", tmp_path)
    folder = shutil.copytree(restored, tmp_path / name)
    results = pd.read_parquet(folder / "results.parquet").query("status == 'done'")
    best = folder / results.set_index("trial")["ppl"].idxmin()
    best.with_name(f"{best.name}-repeat").mkdir()
    command = report(folder, "--plots=none").stdout.splitlines()[-1].strip()
    assert command in Page((folder / "report/index.html").read_text()).texts

    configs = []
    monkeypatch.setattr(raypipe, "train", lambda *arguments: configs.append(load_config(*arguments)))
    program, *arguments = read_words(command)
    assert program == "raypipe"
    assert CliRunner().invoke(app, arguments).exit_code == 0
    expected = json_settings(config_of_record(RunFolder.read_record(best))) | {"out": f"{best}-repeat-2"}
    expected["data.as_chat"] = None  # The release that wrote this trial had no such setting.
    assert json_settings(configs[0]) == expected


@pytest.mark.extended
def test_a_folder_of_plain_runs_gets_the_tables_of_the_sweep_that_they_came_from(tmp_path):
    folder, _ = stored.restore(OLDEST_RELEASE, "sweeps/finished", tmp_path)
    tables = []
    for name in ("sweep", "runs"):
        printed = report(folder, "--plots=none", f"--out={tmp_path / name}-report").stdout
        assert printed.splitlines()[-1].startswith("  raypipe train ")
        paths = (tmp_path / f"{name}-report").glob("sweep_*.txt")
        tables.append({path.name: path.read_text() for path in paths})
        (folder / "results.parquet").unlink(missing_ok=True)
    assert tables[0] == tables[1]
    assert list(tables[0]) == ["sweep_lora.txt"]


@pytest.mark.extended
@pytest.mark.parametrize("change", [{"model": "<Net>"}, {"task": "custom"}, {"data.eval": {"a": "<data.eval.a>"}}])
def test_a_trial_that_was_given_python_objects_gets_no_command(tmp_path, change):
    write_trials(tmp_path, [{LR: lr, "acc": lr} | change for lr in (0.1, 0.2)])
    (tmp_path / "trial-1").mkdir()
    (tmp_path / "trial-1/config.yaml").touch()
    printed = report(tmp_path, "--plots=none").stdout
    assert "Best trial: trial-1" in printed
    assert "raypipe train" not in printed


@pytest.mark.extended
def test_the_plots_of_swept_keys_replace_stale_ones_and_leave_the_released_ones(tmp_path):
    plots = tmp_path / "report/plots"
    plots.mkdir(parents=True)
    for name in ("sweep_optimizer_eps.png", "sweep_mine.png"):
        (plots / name).touch()
    report(write_trials(tmp_path, lr_by_rank()), f"--by=alg,{LR}", "--plots=pdf")
    names = {path.name for path in plots.iterdir()}
    assert {name for name in names if "sweep" in name} == {
        "sweep_mine.png",
        "sweep_optimizer_lr.pdf",
        "sweep_lora_r.pdf",
    }
    assert {"score_by_optimizer_lr.pdf", "time_by_optimizer_lr.pdf"} <= names
    assert len(Page((tmp_path / "report/index.html").read_text()).sources) == len(names) - 1


@pytest.mark.extended
def test_a_random_search_gets_short_tables_and_a_diverged_trial_does_not_flatten_its_plot(tmp_path):
    rng = np.random.default_rng(0)
    trials = []
    for number in range(200):
        drawn = {LR: 10 ** rng.uniform(-5, -2), "optimizer.clip": rng.uniform(0.1, 2), "data.prefix": f"p{number}"}
        trials.append(drawn | {"loss": rng.uniform(1, 2)})
    trials[0] |= {"loss": 1e300, "optimizer.clip": None}
    printed = report(write_trials(tmp_path, trials))
    assert "use --by" not in printed.stderr
    assert "These are the 20 best of 200 values." in printed.stdout
    for stem, length in (("optimizer_lr", 8), ("optimizer_clip", 9), ("data_prefix", 20)):
        assert len(pd.read_csv(tmp_path / f"report/sweep_{stem}.csv")) == length
    assert draw(tmp_path, LR).axes[0].get_ylim()[1] < 3


@pytest.mark.extended
def test_swept_text_stays_text(tmp_path):
    texts = ["<script>alert(1)", "=1+1", "$\\broken{$", "a\x1b[2J"]
    trials = grid({"data.prefix": texts, "data.pack": [False, True], "freeze": [[], ["a_b"]]})
    printed = report(write_trials(tmp_path, [trial | {"acc": number} for number, trial in enumerate(trials)]))
    assert "\x1b" not in printed.output
    page = Page((tmp_path / "report/index.html").read_text())
    assert "script" not in page.tags
    assert {*texts[:3], "true", '["a_b"]'} <= set(page.texts)
    with (tmp_path / "report/sweep_data_prefix.csv").open() as file:
        assert "'=1+1" in [row["data.prefix"] for row in csv.DictReader(file)]
    assert r"\$\textbackslash{}broken\{\$" in (tmp_path / "report/sweep_data_prefix.tex").read_text()


@pytest.mark.parametrize(
    ("trials", "phrases"),
    [
        ([("gpipe", False), ("1f1b", False)], []),
        ([("gpipe", True), ("gpipe", True)], []),
        ([("gpipe", True), ("1f1b", False)], ["a trial that ran alone"]),
        ([("gpipe", True), ("1f1b", True)], ["say nothing about alg"]),
    ],
)
def test_times_of_shared_trials_are_compared_in_silence_only_with_their_like(tmp_path, trials, phrases):
    write_trials(tmp_path, [{"alg": alg, "shared": shared, "acc": 1} for alg, shared in trials])
    warnings = report(tmp_path, "--plots=none").stderr
    assert [phrase for phrase in ("a trial that ran alone", "say nothing about alg") if phrase in warnings] == phrases
    shared = [is_shared for _, is_shared in trials]
    assert list(pd.read_csv(tmp_path / "report/trials.csv").get("shared", [])) == (shared if any(shared) else [])


@pytest.mark.parametrize(
    ("axes", "cause"),
    [
        ({"data.train": ["a.csv", "b.csv"], "data.eval_split": [0.1]}, "data.train"),
        ({"data.train": ["a.csv"], "data.eval_split": [0.1, 0.2]}, "data.eval_split"),
        ({"data.train": ["a.csv"], "data.eval": ["b.csv", "c.csv"]}, "data.eval"),
        ({"data.train": ["a.csv", "b.csv"], "data.eval": ["c.csv"]}, None),
    ],
)
def test_a_report_warns_if_its_trials_were_scored_on_different_rows(tmp_path, axes, cause):
    printed = report(write_trials(tmp_path, grid(axes | {"acc": [50.0]})), "--plots=none")
    causes = re.findall(r"their evaluation rows: (.*?)\. ", printed.stderr)
    assert causes == ([cause] if cause else [])
