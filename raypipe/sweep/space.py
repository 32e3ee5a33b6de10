"""The search space of a sweep: the settings that all trials share, those that vary, and how to search among them."""

import math
import random
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import product
from typing import Any, ClassVar, Literal, NamedTuple

from pydantic import ValidationError

from raypipe.config.fields import Count, NonNegativeInt, Options
from raypipe.config.keys import OPTION_KEYS, check_key, flatten
from raypipe.config.loading import ConfigSource, merge_settings, read_overrides, read_settings
from raypipe.errors import ConfigError
from raypipe.messages import did_you_mean
from raypipe.results.metric_names import KNOWN_METRICS, find_base_metric

_MAX_TRIALS = 100_000
_TUNE_GRID_KEY = "grid_search"
"""`tune.grid_search(values)` is a dict with this one key."""
_DISTRIBUTIONS: dict[str, Callable[[random.Random, float, float], float]] = {
    "uniform": lambda rng, low, high: rng.uniform(low, high),
    "loguniform": lambda rng, low, high: math.exp(rng.uniform(math.log(low), math.log(high))),
    "randint": lambda rng, low, high: math.floor(rng.uniform(low, high)),
}

Sampler = Callable[[random.Random], Any]
"""Draws one value of a setting."""


class SearchConfig(Options):
    """The `search.*` settings, which `raypipe sweep --help` explains."""

    key: ClassVar[str] = "search"
    samples: Count = 1
    seed: NonNegativeInt = 0
    parallel: Count | None = None
    share: bool = False
    scheduler: Literal["asha"] | None = None
    metric: str = "eval_loss"
    grace: Count = 1
    reduction: Count = 3


@dataclass(frozen=True)
class SearchSpace:
    """A sweep file, with all settings by dotted key."""

    base: dict[str, Any]
    """The settings that every trial starts from."""
    grid: dict[str, list[Any]]
    samplers: dict[str, Sampler]
    search: SearchConfig

    @property
    def swept_keys(self) -> list[str]:
        """The keys that vary between trials."""
        return [*self.grid, *self.samplers]

    def combinations(self) -> Iterator[dict[str, Any]]:
        """Yield the values of the swept keys for each trial.

        Each random sample goes with the whole grid, so that trials can be compared. Raising `search.samples` keeps the
        earlier samples.
        """
        for sample in range(self.search.samples):
            sampled = {}
            for key, sampler in self.samplers.items():
                sampled[key] = sampler(random.Random(f"{self.search.seed} {sample} {key}"))
            for values in product(*self.grid.values()):
                yield dict(zip(self.grid, values, strict=True)) | sampled


class _Sections(NamedTuple):
    run: dict[str, Any]
    sweep: dict[str, Any]
    search: dict[str, Any]


def read_search_space(source: ConfigSource, overrides: Iterable[str] = ()) -> SearchSpace:
    """Read a sweep file and its overrides. A plain override of a swept key fixes that key."""
    file = _split_sections(read_settings(source))
    changes = _split_sections(read_overrides(overrides))
    base = merge_settings(file.run, changes.run)
    swept = dict(file.sweep)
    for key, value in changes.run.items():
        if key in swept:
            swept[key] = [value]
    swept |= changes.sweep
    _check_keys(base, swept)

    grid = {}
    for key, value in swept.items():
        values = _grid_values(key, value)
        if values is not None:
            grid[key] = values
    samplers = {key: _make_sampler(key, value) for key, value in swept.items() if key not in grid}

    search = _read_search_config(file.search | changes.search)
    if search.samples > 1 and not samplers:
        raise ConfigError("search.samples is set, but nothing is random. To repeat trials, sweep over seed.")
    trial_count = search.samples * math.prod(map(len, grid.values()))
    if trial_count > _MAX_TRIALS:
        raise ConfigError(f"This sweep has {trial_count:,} trials, and the most is {_MAX_TRIALS:,}. List fewer values.")
    return SearchSpace(base, grid, samplers, search)


def to_python_value(value: Any) -> Any:
    """Turn a NumPy number, as Tune's searchers give them, into Python's own."""
    if hasattr(value, "item"):
        return value.item()
    return value


def _split_sections(settings: Mapping[str, Any]) -> _Sections:
    run = {}
    sections: dict[str, dict[str, Any]] = {"sweep": {}, "search": {}}
    for key, value in settings.items():
        section, _, inner_key = key.partition(".")
        if section not in sections:
            run[key] = value
        elif inner_key:
            sections[section][inner_key] = value
        elif isinstance(value, Mapping):
            sections[section] |= {str(name): inner_value for name, inner_value in value.items()}
        elif value is not None:
            example = "sweep.alg=[gpipe,stale]" if section == "sweep" else "search.samples=8"
            raise ConfigError(f"{section} is a section, not a value. Set one of its keys, as in {example}.")

    sweep = {}
    for key, value in flatten(sections["sweep"]).items():
        is_mapping_setting = key in OPTION_KEYS and isinstance(value, Mapping)
        if is_mapping_setting and _TUNE_GRID_KEY not in value and "choice" not in value:
            for name, inner_value in value.items():  # as in `lora: {r: [4, 8]}`
                sweep[f"{key}.{name}"] = inner_value
        else:
            sweep[key] = value
    return _Sections(run, sweep, sections["search"])


def _check_keys(base: dict[str, Any], swept: dict[str, Any]) -> None:
    keys = [*base, *swept]
    for key in keys:
        if key in SearchConfig.model_fields and key != "seed":
            raise ConfigError(f"{key} belongs in the search section. Write search.{key}.")
    for key, value in swept.items():
        if isinstance(value, str) and re.search(r"[,(]", value):
            raise ConfigError(
                f"sweep.{key} is one text. Write a list as [a,b], and a range as {{loguniform: [low, high]}}."
            )
    for key in keys:
        check_key(key)
    if not swept:
        raise ConfigError("There is nothing to sweep. Add a `sweep` section, or an override such as sweep.seed=[0,1].")
    if "out" in swept:
        raise ConfigError("out can't be swept: each trial gets a folder under it. Move it out of the sweep section.")


def _grid_values(key: str, value: Any) -> list[Any] | None:
    """Return the values that `value` lists, or None if it is a distribution."""
    if isinstance(value, Mapping) and list(value) == [_TUNE_GRID_KEY]:
        value = value[_TUNE_GRID_KEY]
    if isinstance(value, Mapping) or hasattr(value, "sample"):
        return None
    if isinstance(value, str) or not isinstance(value, Iterable):
        value = [value]
    values = [to_python_value(item) for item in value]
    if not values:
        raise ConfigError(f"sweep.{key} lists no value. List at least one, or leave it out.")
    return values


def _make_sampler(key: str, distribution: Any) -> Sampler:
    """Return the sampler for `{uniform: [low, high]}` and the like, or for one of Tune's own distributions."""
    if not isinstance(distribution, Mapping):
        return lambda rng: to_python_value(distribution.sample(random_state=rng.getrandbits(32)))

    known = [*_DISTRIBUTIONS, "choice"]
    name, arguments = next(iter(distribution.items()), ("", None))
    if len(distribution) != 1 or name not in known:
        hint = "" if name in known else did_you_mean(str(name), known)
        raise ConfigError(
            f"sweep.{key} should be a list, or one of {', '.join(known)}, as in {{uniform: [0, 1]}}.{hint}"
        )
    if name == "choice":
        choices = _grid_values(key, arguments) or [arguments]
        return lambda rng: choices[int(rng.random() * len(choices))]
    low, high = _read_bounds(key, name, arguments)
    return lambda rng: _DISTRIBUTIONS[name](rng, low, high)


def _read_bounds(key: str, distribution: str, bounds: Any) -> tuple[float, float]:
    must_be_positive = distribution == "loguniform"
    rule = "0 < low < high" if must_be_positive else "low < high"
    error = ConfigError(f"sweep.{key}: {distribution} takes [low, high], with {rule}.")
    if not isinstance(bounds, list | tuple):
        raise error
    try:
        low, high = map(float, bounds)
    except (TypeError, ValueError, OverflowError):
        raise error from None
    if not math.isfinite(high - low) or low >= high or (must_be_positive and low <= 0):
        raise error
    return low, high


def _read_search_config(settings: dict[str, Any]) -> SearchConfig:
    try:
        search = SearchConfig.model_validate({key: value for key, value in settings.items() if value is not None})
    except ValidationError as error:
        problem = error.errors()[0]
        cause = problem.get("ctx", {}).get("error")
        if isinstance(cause, ConfigError):
            raise cause from None
        reason = problem["msg"].replace("Input should", "it should")
        raise ConfigError(f"search.{problem['loc'][0]}={problem['input']} is not valid: {reason}.") from None

    if search.reduction < 2:
        raise ConfigError("search.reduction=1 would stop no trial. Set it to 2 or more.")
    if find_base_metric(search.metric) is None:
        raise ConfigError(
            f"search.metric={search.metric} is not a metric.{did_you_mean(search.metric, KNOWN_METRICS)} "
            f"Choose from: {', '.join(KNOWN_METRICS)}."
        )
    stopping_keys = search.model_fields_set & {"metric", "grace", "reduction"}
    if stopping_keys and "scheduler" not in settings:
        raise ConfigError(
            f"search.{min(stopping_keys)} is for early stopping, which is off. Set search.scheduler=asha."
        )
    return search
