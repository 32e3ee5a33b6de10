import functools
import gc
import itertools
import os
import sys

os.environ["HF_HUB_OFFLINE"] = "1"
os.environ.pop("RAY_ADDRESS", None)
os.environ |= {"MLFLOW_DISABLE_TELEMETRY": "true", "WANDB_ERROR_REPORTING": "false"}

from tests import emulated_cuda
from tests.emulated_cuda import library

# pytest reads its options after this file, and by then torch is imported.
if "--emulate-cuda" in sys.argv and library.find_obstacle() is None:
    emulated_cuda.switch_on(gpus=2)

import pytest
import torch
import transformers
from hypothesis import settings as hypothesis_settings

from raypipe.imports import import_bitsandbytes
from tests import image_models, samples, zoo
from tests.image_splitting import ImageCase

import_bitsandbytes()  # before a test imports it, or peft, in a way that asks the hub for a kernel

hypothesis_settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
hypothesis_settings.load_profile("seeded")
transformers.logging.disable_progress_bar()
torch.set_num_threads(1)


def pytest_addoption(parser):
    parser.addoption("--extended", action="store_true", help="run the tests that CI adds, in place of the quick ones")
    parser.addoption("--exhaustive", action="store_true", help="run every case of every test")
    parser.addoption("--emulate-cuda", action="store_true", help="run the gpu tests alone, on two emulated GPUs")


def pytest_configure(config):
    if config.getoption("--emulate-cuda") and library.find_obstacle() is None and not torch.cuda.is_available():
        raise pytest.UsageError("The emulated GPUs are missing. Give --emulate-cuda on the command line itself.")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    if config.getoption("--emulate-cuda"):
        _select(config, items, lambda item: item.get_closest_marker("gpu"))
    if not config.getoption("--exhaustive"):
        tiers = {"extended" if config.getoption("--extended") else "quick"}
        if config.getoption("--emulate-cuda"):  # one command runs all that CI does on the emulated device
            tiers = {"quick", "extended"}
        _select(config, items, lambda item: _tier(item) in tiers)
    for item in items:
        if "cluster" in item.fixturenames:  # they share one Ray, and so one process
            item.add_marker(pytest.mark.xdist_group("ray"))


def _select(config, items, is_wanted):
    config.hook.pytest_deselected(items=[item for item in items if not is_wanted(item)])
    items[:] = filter(is_wanted, items)


def _tier(item):
    """Which command runs a test: `make test` (quick), `make test-extended`, or only --exhaustive."""
    if item.get_closest_marker("slow") or item.get_closest_marker("whole_cluster"):
        return "exhaustive"
    if not _is_in_sample(item):
        return "exhaustive" if "cluster" in item.fixturenames else "extended"
    return "extended" if item.get_closest_marker("extended") else "quick"


def _is_in_sample(item):
    """`sampled(n)` chooses a diagonal of a test's grid: one case in n."""
    mark = item.get_closest_marker("sampled")
    if mark is None:
        return True
    parameters = item.callspec.params
    position = parameters.get("stages", 0)
    for grid in item.iter_markers("parametrize"):
        names, values = grid.args
        value = parameters[names] if isinstance(names, str) else tuple(parameters[name] for name in names)
        position += list(values).index(value)
    return position % mark.args[0] == 0


def pytest_collection_finish():
    gc.freeze()  # raypipe collects garbage in every run, which is slow with all the imports to go through


def pytest_runtest_setup(item):
    if item.config.getoption("--emulate-cuda") and not emulated_cuda.is_on():
        pytest.skip(library.find_obstacle())
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device; `make test-emulated` runs it on an emulated one")
    if item.get_closest_marker("real_gpu") and emulated_cuda.is_on():
        pytest.skip("needs a real GPU, not an emulated one")
    if item.get_closest_marker("emulated_gpu") and not emulated_cuda.is_on():
        pytest.skip("needs the emulated GPU of `make test-emulated`")


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    os.environ["RAYPIPE_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """From the name of a model in the zoo to its folder."""

    @functools.cache
    def save(name, with_tokenizer=False):
        folder = tmp_path_factory.mktemp(name)
        (zoo.build_t5() if name == "t5" else zoo.build(name)).save_pretrained(folder)
        if with_tokenizer:
            zoo.tokenizer().save_pretrained(folder)
        return str(folder)

    return save


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """From a task and a kind of model to the folder of a tiny one, with its tokenizer."""

    @functools.cache
    def save(task, kind=None, **changes):
        return samples.save_model(tmp_path_factory.mktemp(task), task, kind, **changes)

    return save


@pytest.fixture(scope="session")
def image_model(tmp_path_factory):
    """From an architecture that reads images to the folder of a tiny one, with its processor."""

    @functools.cache
    def save(model_type):
        if model_type in image_models.NEEDS_TORCHVISION:
            pytest.importorskip("torchvision", reason=f"the processor of {model_type} needs torchvision")
        case = ImageCase.build(model_type, tmp_path_factory.mktemp(model_type))
        return str(case.folder / "model")

    return save


@pytest.fixture
def rows():
    """Three full batches of 10, and a last batch of one row."""
    return zoo.ragged_rows(31)


@pytest.fixture
def settings_for(saved, tmp_path):
    """Five steps of SGD in file order, with a clip that bites, into a new folder each time."""
    numbers = itertools.count()

    def make(model, rows, eval_rows=None, optimizer=None, **changes):
        number = next(numbers)
        data = {"train": zoo.write_rows(tmp_path / "train.jsonl", rows), "shuffle": False}
        if eval_rows is not None:
            data["eval"] = zoo.write_rows(tmp_path / "eval.jsonl", eval_rows)
        return {
            "model": saved(model) if model in (*zoo.ARCHITECTURES, "t5") else str(model),
            "task": "causal_lm",
            "data": data,
            "batch": 10,
            "agg": 4,
            "steps": 5,
            "optimizer": {"name": "sgd", "lr": 0.5, "clip": 0.3, "schedule": "constant"} | (optimizer or {}),
            "out": str(tmp_path / f"run-{number}"),
        } | changes

    return make
