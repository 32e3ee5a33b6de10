"""A config means what its author meant, or is refused with the cause and the fix."""

import pytest

from raypipe import ConfigError
from raypipe.config import flatten, load_config
from raypipe.config.keys import KEYS
from tests.config import page

BASE = {"model": "m", "task": "causal_lm", "data": {"train": "t.txt"}}
FILE = "model: m\ntask: causal_lm\ndata:\n  train: café.txt\noptimizer:\n  lr: 3e-4\nsteps: 7\n"


def test_overrides_are_dotted_and_their_values_are_yaml():
    config = load_config(BASE, ["optimizer.lr=3e-4", "cuts=[a,b]", "optimizer.clip=null", "memory=12GiB", "seed=010"])
    assert (config.optimizer.lr, config.cuts, config.optimizer.clip) == (3e-4, ["a", "b"], None)
    assert (config.memory, config.seed) == (12 * 2**30, 10)


@pytest.mark.parametrize("name", ["007", "true", "a: b", "1e3", "[x]", "#1"])
def test_a_name_stays_text(name):
    assert load_config(BASE, [f"out={name}"]).out == name


def test_nested_and_dotted_keys_are_the_same():
    dotted = {"model": "m", "task": "causal_lm", "data.train": "t.txt", "data.columns.text": "body"}
    assert load_config(dotted) == load_config(BASE, ["data.columns={text: body}"])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, encoding):
    (tmp_path / "run.yaml").write_bytes(FILE.replace("\n", "\r\n").encode(encoding))
    config = load_config(tmp_path / "run.yaml")
    assert (config.data.train, config.optimizer.lr, config.steps) == ("café.txt", 3e-4, 7)


def test_epochs_on_the_command_line_beat_steps_in_the_file(tmp_path):
    (tmp_path / "run.yaml").write_text(FILE)
    config = load_config(tmp_path / "run.yaml", ["epochs=3"])
    assert (config.steps, config.epochs) == (None, 3)


def test_yes_and_no_are_words_among_labels_and_switches_elsewhere():
    config = load_config(BASE, ["data.labels=[no, yes, 007]", "data.shuffle=no", "lora=on", "data.eval.007=1.csv"])
    assert (config.data.labels, config.data.shuffle, config.lora.r) == (["no", "yes", "007"], False, 8)
    assert config.data.evaluation_sets == {"007": "1.csv"}


def test_a_config_survives_being_written_out():
    config = load_config(BASE, ["memory=1GiB", "cuts=a", "optimizer.betas=[0.5, 0.6]", "checkpoint.keep=all"])
    assert load_config(config.model_dump(mode="json")) == config
    assert set(flatten(config.model_dump())) == set(KEYS)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("bacth=4", "Did you mean batch?"),
        ("gradient_checkpointing=true", "Did you mean recompute?"),
        ("loss_type=ipo", "Did you mean preference.loss?"),
        ("ref_model=other", "The reference is always the model as the run starts"),
        ("load_in_4bit=true", "Did you mean frozen_precision=nf4?"),
        ("memory=24", "Add the unit, as in 24GiB"),
        ("memory=[12GiB,24]", "Add the unit, as in 24GiB"),
        ("lr=0.1", "Did you mean optimizer.lr?"),
        ("optimizer=sgd", "optimizer.name=sgd"),
        ("batch=0", "batch=0 is not valid"),
        ("batch=true", "it should be a number"),
        ("batch=2.5", "batch=2.5 is not valid"),
        ("optimizer.lr=.nan", "optimizer.lr=nan is not valid"),
        ("agg=16", "Set agg to 8 or less"),
        ("batch", "key=value"),
        ("cuts=[a", "Correct the YAML"),
        ("eval_every=5", "Set data.eval"),
        ("generate.num_beam=4", "Did you mean num_beams?"),
        ("generate={num_beams: 0}", "generate.num_beams=0 is not valid"),
        ("lora.r=0", "lora.r=0 is not valid"),
        ("data.eval={a b: x.csv}", "data.eval={'a b': 'x.csv'} is not valid"),
        ("data.labels=[a, a]", "lists a twice"),
        ("model=null", "model is not set"),
    ],
)
def test_a_bad_setting_is_named_with_its_fix(override, message):
    with pytest.raises(ConfigError) as caught:
        load_config(BASE, [override])
    assert message in str(caught.value)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (FILE + "steps: 8\n", "line 8: steps is given twice"),
        (FILE.replace("  train", "\ttrain"), "line 4: .* Indent with spaces"),
        ("- a\n- b\n", "is not a config"),
        ("model: !!python/object/apply:os.getcwd []\n", "line 1"),
        ("batch: 8\ncuts: " + "[" * 5000, "line 2: this is nested over 32 levels deep"),
        ("a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40)), "200,000 values"),
        ("a: &a [*a]\n", "200,000 values"),
        ("#" * 2**21, "over 1 MiB"),
    ],
    ids=lambda text: text[:20],
)
def test_a_bad_file_is_named_with_its_line(tmp_path, text, message):
    (tmp_path / "run.yaml").write_text(text)
    with pytest.raises(ConfigError, match=message):
        load_config(tmp_path / "run.yaml")


def test_the_manual_lists_every_setting_as_it_is():
    assert page.PAGE.read_text() == page.page(), "Run: python -m tests.config.page"
