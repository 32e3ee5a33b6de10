"""Compare the preference losses with TRL's: raypipe's loss at step 4 with TRL's own on the weights of step 3."""

import argparse
import tempfile
from pathlib import Path
from typing import Any

import datasets
import torch
import transformers
import trl
from trl.experimental import orpo

import raypipe
from benchmarks.preferences import PAIRS_FILE, tokenize_pairs
from benchmarks.rounds import print_header, print_row
from benchmarks.tool_calls import MODEL
from benchmarks.workloads import write_jsonl
from raypipe.config import load_config
from raypipe.console.display import Display
from raypipe.tasks.preference.sides import read_sides
from raypipe.trainer.preparation import Purpose, prepare
from raypipe.trainer.validation import validate_config

_BATCH = 4
_CASES: dict[str, dict[str, Any]] = {
    "dpo": {"task": "dpo"},
    "ipo": {"task": "dpo", "preference.loss": "ipo"},
    "kto": {"task": "kto", "preference.undesirable_weight": 1.5},
    "orpo": {"task": "orpo"},
    "reward": {"task": "reward"},
}
_TEXT_ROW = {"prompt": "a", "chosen": " b", "rejected": " c"}


def main() -> None:
    """Print both losses for each case."""
    parser = argparse.ArgumentParser("python -m benchmarks.trl_losses", description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help=f"the folder that holds {PAIRS_FILE}")
    pairs = tokenize_pairs(parser.parse_args().data / PAIRS_FILE, 4 * _BATCH)
    feedback = []
    for index, pair in enumerate(pairs):
        answer = pair["chosen_ids" if index % 4 else "rejected_ids"]
        feedback.append({"prompt_ids": pair["prompt_ids"], "completion_ids": answer, "label": bool(index % 4)})

    print_header("Loss", "raypipe", "TRL")
    for name, changes in _CASES.items():
        with tempfile.TemporaryDirectory() as scratch:
            rows: list[Any] = feedback if name == "kto" else pairs
            write_jsonl(Path(scratch, "rows.jsonl"), rows)
            data = {"train": f"{scratch}/rows.jsonl", "shuffle": False}
            optimizer = {"lr": 2e-5, "schedule": "constant"}
            settings = {"model": MODEL, "data": data, "batch": _BATCH, "agg": 1, "optimizer": optimizer} | changes
            settings |= {"device": "cpu", "out": f"{scratch}/run"}
            if name == "kto":
                rows = _add_mismatched_answers(settings, rows)
            model_folder = raypipe.train(settings | {"steps": 3}, quiet=True).path / "model"
            losses = _compute_trl_losses(name, str(model_folder), rows[-_BATCH:], scratch)
            own = raypipe.train(settings | {"steps": 4}, quiet=True).metrics["loss"]
        for suffix, loss in losses.items():
            print_row(name + suffix, f"{own:.6f}", f"{loss:.6f}")


def _add_mismatched_answers(settings: dict[str, Any], rows: list[Any]) -> list[Any]:
    """Give TRL the same answers of other rows for its estimate of the KL divergence."""
    examples = prepare(validate_config(load_config(settings)), Display(), Purpose.INSPECT).workload.train
    sides = [read_sides(examples, index)[1] for index in range(len(rows))]
    return [
        row | {"KL_completion_ids": side.ids[len(row["prompt_ids"]) :].tolist()}
        for row, side in zip(rows, sides, strict=True)
    ]


@torch.no_grad()
def _compute_trl_losses(name: str, model_folder: str, rows: list[Any], scratch: str) -> dict[str, float]:
    """Return the loss of TRL's trainer on a batch, by a suffix for its name."""
    options = {"output_dir": scratch, "use_cpu": True, "bf16": False, "report_to": [], "gradient_checkpointing": False}
    common = {"processing_class": transformers.AutoTokenizer.from_pretrained(model_folder)}
    common["train_dataset"] = datasets.Dataset.from_list([_TEXT_ROW] * _BATCH)
    model = _load(model_folder, name)
    if name == "reward":
        trainer = trl.RewardTrainer(model, args=trl.RewardConfig(**options), **common)
        rows = [{side: row["prompt_ids"] + row[side] for side in ("chosen_ids", "rejected_ids")} for row in rows]
    elif name == "kto":
        trainer = trl.KTOTrainer(model, _load(MODEL, name), trl.KTOConfig(undesirable_weight=1.5, **options), **common)
    elif name == "orpo":
        return _compute_orpo_losses(orpo.ORPOTrainer(model, args=orpo.ORPOConfig(**options), **common), rows)
    else:
        config = trl.DPOConfig(loss_type=["ipo" if name == "ipo" else "sigmoid"], **options)
        trainer = trl.DPOTrainer(model, _load(MODEL, name), config, **common)
    return {"": float(trainer.compute_loss(trainer.model, trainer.data_collator(rows)))}


def _compute_orpo_losses(trainer: Any, rows: list[Any]) -> dict[str, float]:
    """Return TRL's loss, and the same with the answers' own mean in the place of its term over the prompts too."""
    features = []
    for row in rows:
        feature: dict[str, list[int]] = {}
        for side in ("chosen", "rejected"):
            ids = row["prompt_ids"] + row[f"{side}_ids"]
            labels = [-100] * len(row["prompt_ids"]) + row[f"{side}_ids"]
            feature |= {f"{side}_input_ids": ids, f"{side}_attention_mask": [1] * len(ids), f"{side}_labels": labels}
        features.append(feature)
    loss, metrics = trainer.get_batch_loss_metrics(trainer.model, trainer.data_collator(features))
    on_answers = float(loss) - metrics["nll_loss"] - metrics["logps/chosen"]
    return {"": float(loss), ", with TRL's likelihood term taken on the answers alone": on_answers}


def _load(name: str, case: str) -> Any:
    auto = transformers.AutoModelForSequenceClassification if case == "reward" else transformers.AutoModelForCausalLM
    return auto.from_pretrained(name, dtype=torch.float32)


if __name__ == "__main__":
    main()
