"""A run from before chats were labelled as they are now goes on, with its own digests and without `data.as_chat`."""

import json

import pytest
import transformers
import yaml

import raypipe
from raypipe import ConfigError
from raypipe.commands.stored_run import StoredRun
from raypipe.sweep.folder import SweepFolder
from raypipe.sweep.space import read_search_space
from raypipe.sweep.trials import list_trials, shared_settings
from tests import reference
from tests.harness import TOLERANCE, assert_same_weights, evaluate_run, run, snapshot
from tests.release import stored

RELEASE = "release-ba2e14d"
STEPS_PER_EPOCH = 3  # 11 rows in batches of 4


def restore_in_epochs(name, root, epochs, steps):
    """A stored run, as if it had been asked for `epochs` and had counted `steps` in them."""
    folder, settings = stored.restore(RELEASE, name, root)
    record = stored.record_of(folder)
    record["config"] |= {"steps": None, "epochs": epochs}
    record |= {"steps": steps, "finished": record["finished"] and steps}
    (folder / "run.json").write_text(json.dumps(record))
    return folder, settings | {"steps": None, "epochs": epochs}


def test_it_keeps_as_chat_false_through_every_resume_and_evaluation(tmp_path):
    folder, settings = stored.restore(RELEASE, "runs/unfinished-sync", tmp_path)
    assert StoredRun(folder).config_for_evaluation().data.as_chat is False
    assert list(raypipe.load_results(folder)["data.as_chat"]) == [False]
    evaluate_run(folder)
    assert stored.record_of(folder)["format"] == 1
    for steps in (16, 17):
        with pytest.raises(ConfigError, match=r"its data\.as_chat is false, not true"):
            raypipe.train(settings | {"data.as_chat": True})
        run(settings | {"steps": steps})
        assert yaml.safe_load((folder / "config.yaml").read_text())["data"]["as_chat"] is False


@pytest.mark.parametrize("old_steps", [12, 24])
def test_it_goes_on_to_its_new_length_with_one_warning(tmp_path, capsys, old_steps):
    folder, settings = restore_in_epochs("runs/unfinished-sync", tmp_path, epochs=6, steps=old_steps)
    with pytest.raises(ConfigError, match="it has 6 epochs, not 5"):
        run(settings | {"epochs": 5})
    result = run(settings)
    warnings = capsys.readouterr().err
    assert "corrected labels" not in warnings
    assert f"now has 18 steps, in the place of {old_steps}" in warnings
    expected = stored.undisturbed(RELEASE, folder, 6 * STEPS_PER_EPOCH)
    assert list(result.steps["loss"]) == pytest.approx(expected.losses, rel=TOLERANCE)


def test_its_chats_get_the_corrected_labels_with_one_warning_and_its_instructions_stay_text(tmp_path, capsys):
    folder, settings = stored.restore(RELEASE, "chats/run", tmp_path)
    vocabulary = transformers.AutoTokenizer.from_pretrained(folder / "model").get_vocab()
    rows = []
    for prompt, answer in [("here cat <end> there sings <end> here cat <end> there", "sleeps"), ("dog", "runs")]:
        prompt_ids, answer_ids = ([vocabulary[word] for word in text.split()] for text in (prompt, f"{answer} <end>"))
        rows.append({"input_ids": prompt_ids + answer_ids, "labels": [-100] * len(prompt_ids) + answer_ids})
    expected = reference.train(settings | {"model": str(folder / "model"), "steps": 3}, rows)

    result = run(settings | {"steps": 5})
    assert list(result.steps["loss"][2:]) == pytest.approx(expected.losses, rel=TOLERANCE)
    (warning,) = [line for line in capsys.readouterr().err.splitlines() if "corrected labels apply" in line]
    assert "no labels to 1 answer of weight 0" in warning
    assert "Dropped 1 row whose label is false" in warning
    run(settings | {"steps": 6})
    assert "corrected labels" not in capsys.readouterr().err


def test_one_that_is_already_past_its_new_end_is_evaluated_and_exported_where_it_is(tmp_path):
    folder, settings = restore_in_epochs("runs/unfinished-sync", tmp_path, epochs=1, steps=16)
    saved = stored.saved_step(folder)
    assert saved > STEPS_PER_EPOCH
    (folder / "evals.parquet").unlink(missing_ok=True)
    result = run(settings)
    assert list(result.evals["step"]) == [saved]
    assert_same_weights(folder / "model", stored.undisturbed(RELEASE, folder, saved).model.state_dict())
    files = snapshot(folder)
    run(settings)
    assert snapshot(folder) == files


@pytest.mark.parametrize("epochs", [4, 8])
def test_a_finished_one_stays_finished_whatever_its_epochs_now_come_to(tmp_path, epochs):
    folder, settings = restore_in_epochs("runs/finished-sync", tmp_path, epochs, steps=16)
    files = snapshot(folder)
    run(settings)
    assert snapshot(folder) == files


@pytest.mark.parametrize(("name", "subject"), [("train.csv", "data"), ("model/model.safetensors", "model")])
def test_its_old_digests_still_refuse_a_changed_file(tmp_path, name, subject):
    _, settings = restore_in_epochs("runs/unfinished-sync", tmp_path, epochs=6, steps=24)
    path = tmp_path / stored.JOB_FOLDER / name
    content = bytearray(path.read_bytes())
    content[-4] ^= 1
    path.write_bytes(content)
    with pytest.raises(ConfigError, match=f"the {subject} has changed since"):
        run(settings)


def test_with_a_truncated_record_and_no_copy_it_is_exported_evaluated_and_resumed(tmp_path, capsys):
    folder, settings = stored.restore(RELEASE, "runs/unfinished-sync-lora", tmp_path)
    expected = stored.undisturbed(RELEASE, folder, stored.saved_step(folder))
    (folder / "run.json").write_bytes((folder / "run.json").read_bytes()[:500])
    assert_same_weights(raypipe.export(folder, tmp_path / "exported", quiet=True), expected.model.state_dict())
    assert "run.json is damaged (it is cut short" in capsys.readouterr().err
    loss = evaluate_run(folder).metrics["eval_loss"]
    assert loss == pytest.approx(stored.eval_loss_of(RELEASE, expected), rel=TOLERANCE)
    run(settings)
    stored.assert_ended_as_if_undisturbed(RELEASE, folder, settings["steps"])
    assert "model/weights" in stored.record_of(folder)["contents"]


def test_after_its_steps_are_lost_total_time_goes_on_from_its_last_evaluation(tmp_path, capsys):
    folder, settings = stored.restore(RELEASE, "runs/finished-sync", tmp_path)
    before = sum(stored.step_times(folder, 16))
    (folder / "steps.parquet").unlink()
    result = run(settings | {"steps": 17})
    assert "has lost 16 rows" in capsys.readouterr().err
    assert result.metrics["total_time"] == pytest.approx(before + result.steps["seconds"].sum())


@pytest.mark.parametrize("overrides", [[], ["data.as_chat=false"], ["data.as_chat=auto"]])
def test_a_sweep_keeps_its_trials_names_and_gives_them_as_chat_false(tmp_path, overrides):
    path, settings = stored.restore(RELEASE, "sweeps/finished", tmp_path)
    names = sorted(record.parent.name for record in path.glob("*/run.json"))
    space = read_search_space(settings, overrides)
    for stored_format in (1, 2):
        with SweepFolder(path) as folder:
            assert folder.record["format"] == stored_format
            trials = list_trials(space, folder.implied_settings)
            assert sorted(trial.name for trial in trials) == names
            assert {trial.config.data.as_chat for trial in trials} == {False}
            folder.start(shared_settings(trials, space))
        with pytest.raises(ConfigError, match=r"its data\.as_chat is false, not true"):
            raypipe.run_sweep(settings, ["data.as_chat=true"])
