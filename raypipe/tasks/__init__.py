"""Tasks: how files become rows, rows become micro-batches, and a model's output becomes a loss and metrics."""

from raypipe.tasks.causal_lm import CausalLM
from raypipe.tasks.classification import Classification
from raypipe.tasks.masked_lm import MaskedLM
from raypipe.tasks.seq2seq import Seq2Seq
from raypipe.tasks.token_task import TokenTask

TASKS: dict[str, type[TokenTask]] = {
    "causal_lm": CausalLM,
    "masked_lm": MaskedLM,
    "seq2seq": Seq2Seq,
    "classification": Classification,
}
