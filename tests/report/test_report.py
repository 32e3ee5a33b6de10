"""`raypipe report` and `raypipe.load_results`."""

import csv
import io
import re
from html.parser import HTMLParser

import pandas as pd
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from PIL import Image, ImageColor
from typer.testing import CliRunner

import raypipe
from raypipe.cli import app
from raypipe.report.formats import ReportTable, escape_unprintable, to_csv, to_latex, to_markdown, to_text
from raypipe.report.plotting import get_style
from raypipe.results.sweep_tables import make_results_table, make_trial_rows
from raypipe.schedules import SCHEDULES
from raypipe.schedules.algorithms import ASYNC_ALGORITHMS
from tests.harness import run
from tests.report.synthetic_sweep import write_sweep

KEYS = ["alg", "batch", "agg"]


def report(*arguments, status=0):
    """Run the command, check its exit status, and return what it printed."""
    result = CliRunner().invoke(app, ["report", *map(str, arguments)])
    assert result.exit_code == status, result.output
    return result


class Page(HTMLParser):
    """The tags, the pieces of text and the linked sources of an HTML page."""

    def __init__(self, text):
        super().__init__()
        self.tags = set()
        self.texts = []
        self.sources = []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.sources += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.texts.append(data)


def test_the_summary_is_what_pandas_describes(tmp_path):
    folder = write_sweep(tmp_path, seeds=range(3))
    printed = report(folder, "--plots=none", "--format=csv", "--stats=count,mean,std,min,25%,50%,75%,max").stdout
    expected = pd.read_parquet(folder / "results.parquet").groupby(KEYS)[["acc", "total_time", "eval_loss"]].describe()
    expected.columns = ["_".join(levels) for levels in expected.columns]
    for source in (io.StringIO(printed), folder / "report/summary.csv"):
        pd.testing.assert_frame_equal(pd.read_csv(source, index_col=KEYS), expected, check_dtype=False)


def test_the_time_to_a_target_and_its_speed_up_are_those_of_the_evaluations(tmp_path):
    folder = write_sweep(tmp_path)
    text = report(folder, "--plots=none", "--target=70.5").stdout
    table = pd.read_csv(folder / "report/speed.csv", index_col=KEYS)
    # From `write_sweep`: one seed gets there at step 8 and the other at step 12, and the groups' steps take 1, 2, 0.5
    # and 1 seconds.
    assert list(table["time_to_target"]) == [10, 20, 5, 10]
    assert list(table["speed_up_to_target"]) == list(table["speed_up"]) == [1, 1, 2, 2]
    assert "Soonest to acc ≥ 70.5: alg=stale, batch=16, agg=2, in 5 s, 2.00 times as fast as gpipe." in text
    assert re.search(r"^batch +2 +16, 32$", text, re.MULTILINE)

    text = report(folder, "--plots=none", "--target=80.5", "--baseline=stale").stdout  # Only seed 1 ends with 81.
    assert "In no group did every trial reach" in text
    table = pd.read_csv(folder / "report/speed.csv")
    assert list(table["reached"]) == [1] * 4
    assert table["speed_up_to_target"].isna().all()
    assert list(table["speed_up"]) == [0.5, 0.5, 1, 1]

    text = report(folder, "--plots=none", "--score=eval_loss", "--target=0.125").stdout  # That is step 8.
    assert "Soonest to eval_loss ≤ 0.125: alg=stale, batch=16, agg=2, in 4 s" in text


def test_a_group_that_mixes_more_than_seeds_is_warned_of(tmp_path):
    folders = [write_sweep(tmp_path / str(lr), settings={"optimizer.lr": lr}) for lr in (0.1, 0.2)]
    assert "Warning" not in report(folders[0], "--plots=none").stderr
    warnings = report(*folders, "--plots=none").stderr
    assert "They differ in optimizer.lr. The summary pools them, so see the acc by each swept key." in warnings
    assert "To keep them apart, use --by alg,batch,agg,optimizer.lr" in warnings
    assert "Best trial" not in report(folders[0], "--plots=none").stdout
    assert re.search(r"Best trial: .*optimizer\.lr=0\.\d.*with acc 81", report(*folders, "--plots=none").stdout)
    assert "Scores are percentages" in report(folders[0], "--plots=none", "--target=0.7").stderr
    assert "Warning" not in report(tmp_path, "--plots=none", "--by=alg,batch,optimizer.lr").stderr


def test_algorithms_that_ran_on_other_models_are_not_compared_in_silence(tmp_path):
    folders = [write_sweep(tmp_path / alg, algs=[alg], settings={"model": alg}) for alg in ("gpipe", "stale")]
    assert "also differ in model, so no comparison is of alg alone" in report(*folders, "--plots=none").stderr


def test_runs_of_one_algorithm_get_no_verdict_on_algorithms(tmp_path):
    for lr in (0.1, 0.2):
        write_sweep(tmp_path / str(lr), algs=["gpipe"], batches=[16], settings={"optimizer.lr": lr})
    printed = report(tmp_path, "--plots=none", "--by=folder", "--target=70.5")
    assert "Soonest to acc ≥ 70.5" in printed.stdout
    assert "times as fast" not in printed.stdout
    assert "Warning" not in printed.stderr


def test_the_first_of_two_sets_is_described_once(settings_for, rows):
    settings = settings_for("gpt2", rows, rows[:4], steps=1)
    settings["data"]["eval"] = {"dev": settings["data"]["eval"], "test": settings["data"]["train"]}
    printed = report(run(settings).path, "--plots=none", "--format=csv", "--stats=mean").stdout
    scores = {column.removesuffix("_mean") for column in pd.read_csv(io.StringIO(printed), index_col=KEYS)}
    assert scores == {"ppl", "eval_loss", "test_ppl", "test_eval_loss", "total_time"}


def test_every_plot_is_written_in_the_colours_of_its_algorithms_and_the_page_needs_nothing_else(tmp_path):
    (tmp_path / "report/plots").mkdir(parents=True)
    for name in ("mine.pdf", "time_by_seed.png"):
        (tmp_path / "report/plots" / name).touch()
    report(write_sweep(tmp_path), "--plots=png,pdf")
    assert (tmp_path / "report/plots/mine.pdf").exists()
    images = {path.stem: path for path in (tmp_path / "report/plots").glob("*.png")}
    assert set(images) == {
        "score_against_time",
        "loss_per_step",
        "loss_per_epoch",
        "score_per_epoch",
        "grad_norm_per_stage",
        "gap_per_stage",
        "score_bars",
        "score_by_batch",
        "time_bars",
        "time_by_batch",
        "stage_time",
    }
    for name, path in images.items():
        colours = {colour for _, colour in Image.open(path).convert("RGB").getcolors(1 << 24)}
        drawn = [alg for alg in ("gpipe", "stale", "msnag") if ImageColor.getrgb(get_style(alg).colour) in colours]
        assert drawn == (["stale"] if name == "gap_per_stage" else ["gpipe", "stale"]), name
        assert path.with_suffix(".pdf").read_bytes().startswith(b"%PDF")
    sources = Page((tmp_path / "report/index.html").read_text()).sources
    assert len(sources) == len(images)
    assert all(source.startswith("data:image/png") for source in sources)


def test_no_two_algorithms_share_a_colour_and_synonyms_do():
    names = ("sync", "ddp", *SCHEDULES, *ASYNC_ALGORITHMS)
    algorithms = [ASYNC_ALGORITHMS.get(name, name) for name in names]
    colours = [get_style(name).colour for name in names]
    pairs = set(zip(algorithms, colours, strict=True))
    assert len(pairs) == len(set(algorithms)) == len(set(colours))


def test_runs_join_a_sweep_and_their_names_stay_text(settings_for, rows, tmp_path):
    names = ["<script>alert(1)", "=1+1", "$\\broken{"]
    runs = [run(settings_for("gpt2", rows, rows, steps=2, out=str(tmp_path / "runs" / name))) for name in names]
    results = raypipe.load_results(tmp_path / "runs", [write_sweep(tmp_path / "sweep"), runs[0].path])
    assert len(results) == 3 + 8  # The runs, and the sweep's trials, which have three evaluations each.
    assert results.set_index("trial").loc["=1+1", "ppl"] == runs[1].metrics["ppl"]
    assert len(raypipe.load_evals(tmp_path).merge(results, on="folder")) == 3 + 8 * 3
    report(*(result.path for result in runs), "--by=trial")
    page = Page((runs[0].path / "report/index.html").read_text())
    assert "script" not in page.tags
    assert set(names) <= set(page.texts)
    for name in ("summary", "trials"):
        with (runs[0].path / f"report/{name}.csv").open() as file:
            assert {row["trial"] for row in csv.DictReader(file)} == {names[0], "'=1+1", names[2]}


@given(
    st.text(min_size=1).filter(lambda text: text == text.strip())
    | st.text("|\\*_`<>[]&$%#{}^~=@+-a1\x1b\n", min_size=1)
)
def test_any_name_is_one_cell_of_text_in_each_format(name):
    frame = pd.DataFrame({"trial": [name], "acc": [-1.5]}).set_index("trial")
    table = ReportTable(name="t", title="", note="", frame=frame)
    _, (cell, number) = csv.reader(io.StringIO(to_csv(table), newline=""))
    assert cell in (name, f"'{name}")
    assert not cell.lstrip().startswith(("=", "+", "-", "@"))
    assert number == "-1.5"
    page = Page(MarkdownIt("commonmark").enable(["table", "strikethrough"]).render(to_markdown(table)))
    assert escape_unprintable(name) in page.texts
    assert page.tags == {"table", "thead", "tbody", "tr", "th", "td"}
    row = to_latex(table).splitlines()[4].removesuffix(r" & -1.500 \\")
    assert not set(re.sub(r"\\text[a-z]+\{\}|\\[&%$#_{}]|\{[\[*]\}", "", row)) & set("\\&%$#_{}~^")
    assert len(to_text(table).splitlines()) == 2
    assert "\x1b" not in to_text(table)


def test_a_columns_type_never_depends_on_the_rows(tmp_path):
    odd_settings = {"batch": "many", "memory": [1, 2], "lora": {"r": 4}, "optimizer.lr": 1, "data.eval": {"a": "b"}}
    empty = make_results_table([make_trial_rows("a", tmp_path, {}, "skipped", "no").result])
    odd = make_results_table([make_trial_rows("a", tmp_path, odd_settings, "skipped", "no").result])
    full = pq.read_table(write_sweep(tmp_path / "sweep") / "results.parquet").drop_columns("acc")
    types = []
    for table in (empty, odd, full):
        types.append({field.name: str(field.type) for field in table.schema})
    assert types[0] == types[1] == types[2]
    expected = {"agg": "int64", "lora.r": "int64", "optimizer.lr": "double", "data.pack": "bool", "cuts": "string"}
    assert expected.items() <= types[0].items()
    assert odd.select(["batch", "memory", "lora.r"]).to_pylist() == [{"batch": None, "memory": "[1, 2]", "lora.r": 4}]


@pytest.mark.parametrize(
    ("argument", "fix"),
    [
        ("--by=bacth", "Did you mean batch?"),
        ("--by=", "Name a setting"),
        ("--score=ppl", "These trials have: total_time, loss, eval_loss, acc"),
        ("--stats=mode", "Choose from: count"),
        ("--format=html", "Choose from: text"),
        ("--baseline=1f1b", "Choose from: gpipe, stale"),
        ("--target=nan", "--target needs a number"),
        ("absent", "There is no folder"),
    ],
)
def test_a_bad_report_exits_2_and_writes_nothing(tmp_path, argument, fix):
    assert fix in report(write_sweep(tmp_path), argument, status=2).stderr
    assert not (tmp_path / "report").exists()
