"""One timed run of TRL's `DPOTrainer` on tokenized pairs, for benchmarks/preferences.py. It prints a line of JSON."""

import json
import os
import resource
import sys
import tempfile
import time
from typing import Any

import datasets
import peft
import torch
import transformers
import trl

LORA_RANK = 16
LEARNING_RATE = 1e-4


class TokenizedDPOTrainer(trl.DPOTrainer):
    """Takes the tokens as they are, and times a reference pass that comes before training."""

    reference_seconds = 0.0

    def _prepare_dataset(self, dataset: Any, *arguments: Any) -> Any:
        return dataset

    def _precompute_ref_logps(self, *arguments: Any) -> Any:
        start = time.perf_counter()
        dataset = super()._precompute_ref_logps(*arguments)
        self.reference_seconds += time.perf_counter() - start
        return dataset


def main(model_name: str, pairs_file: str, batch: int, precision: str, rows: int, precompute: bool) -> None:
    """Train for one epoch, with `rows` pairs in a micro-batch. torchrun says how many processes share it."""
    dtype = torch.bfloat16 if precision == "bf16" else torch.float32
    with tempfile.TemporaryDirectory() as out:
        settings = trl.DPOConfig(
            output_dir=out,
            use_cpu=True,
            bf16=precision == "bf16",
            per_device_train_batch_size=rows,
            gradient_accumulation_steps=batch // rows // int(os.environ["WORLD_SIZE"]),
            num_train_epochs=1,
            learning_rate=LEARNING_RATE,
            optim="adamw_torch_fused",
            gradient_checkpointing=False,
            precompute_ref_log_probs=precompute,
            pad_to_multiple_of=None,
            ddp_backend="gloo",
            ddp_find_unused_parameters=False,
            save_strategy="no",
            logging_strategy="no",
            disable_tqdm=True,
            report_to=[],
        )
        trainer = TokenizedDPOTrainer(
            transformers.AutoModelForCausalLM.from_pretrained(model_name, dtype=dtype),
            args=settings,
            train_dataset=datasets.load_dataset("json", data_files=pairs_file, split="train"),
            processing_class=transformers.AutoTokenizer.from_pretrained(model_name),
            peft_config=peft.LoraConfig(r=LORA_RANK, lora_alpha=2 * LORA_RANK, target_modules="all-linear"),
        )
        start = time.perf_counter()
        trainer.train()
        seconds = trainer.reference_seconds + time.perf_counter() - start
    if os.environ["RANK"] == "0":
        print(json.dumps({"seconds": seconds, "peak": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024}))


if __name__ == "__main__":
    main(*json.loads(sys.argv[1]))
