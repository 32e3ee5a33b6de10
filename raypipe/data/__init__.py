"""From a user's files to prepared examples, and from examples to the micro-batches of each step.

Data takes three shapes on its way. A *record* is a line of a file, by column (`records`), and comes from a source
(`sources`). A *row* has the same values by role, such as `text` and `label` (`roles`). An *example* is a row that a
task has tokenized, and is kept in a memory-mapped table (`examples`), from which `batching` draws each step.

Read `reader.py` first: it turns a source into the rows of a task.
"""
