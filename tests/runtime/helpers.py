"""What the tests of this folder share, apart from fixtures."""

from raypipe.config import load_config


def config_without_model(**settings):
    """Return a config that is enough to choose devices and start actors."""
    return load_config({"model": "-", "task": "-", "data.train": "-"} | settings)


def run_after_load(monkeypatch, pipeline, function):
    """Have `pipeline` call `function` on every stage, each time that it has loaded them."""
    load = pipeline.load

    def load_then_run(*args):
        load(*args)
        pipeline.run_on_stages(function)

    monkeypatch.setattr(pipeline, "load", load_then_run)
