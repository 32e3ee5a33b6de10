"""What `dpo`, `orpo`, `kto` and `reward` share. An example of each has two sequences, which are called its sides.

For a pair they are the prompt with the chosen answer, and with the rejected one. For `kto` they are the prompt with its
own completion, and with another row's.

1. `pairs` reads and tokenizes a row with two answers, and `feedback` a row with one answer and a verdict.
2. `sides` turns two token sequences into an example, and examples into the inputs of a micro-batch.
3. `policy_task` is the base class of the tasks that train a language model, by the log-probabilities of the sides.
4. `rewards` makes the metrics of the tasks on pairs.

trainer/reference_pass.py computes the reference model's log-probabilities.
"""
