"""Reading a file's content as a run would."""

import pytest

from raypipe.config import load_config
from raypipe.data.reader import RowReader
from raypipe.data.sources import FileSource
from raypipe.tasks.predict.registry import PREDICTORS
from raypipe.tasks.registry import TASKS


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    """A function that saves text as a file and returns its rows, as tuples of the texts and the label.

    Further keywords are `data` settings.
    """
    folder = tmp_path_factory.mktemp("tables")

    def save_and_read(content, name="a.csv", task="classification", saved_as="utf-8", **data):
        (folder / name).write_bytes(content.encode(saved_as))
        config = load_config({"model": "-", "task": task, "data": data}, required_data=None)
        reader = RowReader(config, TASKS[task].row_formats)
        rows = []
        for _, values in reader.read_rows(FileSource(name, [folder / name]), []):
            rows.append(tuple(values[role] for role in ("text", "text_pair", "label") if role in values))
        return rows

    return save_and_read


@pytest.fixture(scope="module")
def read_with(tmp_path_factory):
    """A function that saves text as a file and returns the values of its rows, as a reader of this class gives them.

    Further keywords are `data` settings.
    """
    folder = tmp_path_factory.mktemp("rows")

    def save_and_read(reader_class, task, content, name, saved_as="utf-8", is_labelled=True, remarks=None, **data):
        (folder / name).write_bytes(content.encode(saved_as))
        config = load_config({"model": "-", "task": task, "data": data}, required_data=None)
        formats = (TASKS if is_labelled else PREDICTORS)[task].row_formats
        reader = reader_class(config, formats, is_labelled)
        rows = reader.read_rows(FileSource(name, [folder / name]), [] if remarks is None else remarks)
        return [row.values for row in rows]

    return save_and_read
