"""A sweep file: the settings that all trials share, those that vary, and how to search among them."""

import math
import random
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import product
from typing import Any, ClassVar, Literal

from pydantic import ValidationError

from raypipe.config.fields import Count, NonNegativeInt, Options
from raypipe.config.keys import check_key, flatten
from raypipe.config.loading import ConfigSource, merge_settings, read_overrides, read_settings
from raypipe.errors import ConfigError
from raypipe.messages import did_you_mean
from raypipe.results.metric_names import KNOWN, known_form

_MOST_TRIALS = 100_000
_GRID = "grid_search"
_RANGES: dict[str, Callable[..., Any]] = {
    "uniform": lambda draw, low, high: draw.uniform(low, high),
    "loguniform": lambda draw, low, high: math.exp(draw.uniform(math.log(low), math.log(high))),
    "randint": lambda draw, low, high: math.floor(draw.uniform(low, high)),
}
Draw = Callable[[random.Random], Any]


class Search(Options):
    key: ClassVar[str] = "search"
    samples: Count = 1
    seed: NonNegativeInt = 0
    parallel: Count | None = None
    scheduler: Literal["asha"] | None = None
    metric: str = "eval_loss"
    grace: Count = 1
    reduction: Count = 3


@dataclass(frozen=True)
class Space:
    base: dict[str, Any]
    grid: dict[str, list[Any]]
    draws: dict[str, Draw]
    search: Search

    @property
    def swept(self) -> list[str]:
        return [*self.grid, *self.draws]

    def combinations(self) -> Iterator[dict[str, Any]]:
        """Each draw goes with the whole grid, so that trials can be compared. More samples keep the earlier ones."""
        for sample in range(self.search.samples):
            drawn = {key: draw(random.Random(f"{self.search.seed} {sample} {key}")) for key, draw in self.draws.items()}
            yield from (dict(zip(self.grid, each, strict=True)) | drawn for each in product(*self.grid.values()))


def read_space(source: ConfigSource, overrides: Iterable[str] = ()) -> Space:
    """A plain override of a swept key fixes it."""
    (base, swept, search), (changes, more_swept, more_search) = map(
        _parted, (read_settings(source), read_overrides(overrides))
    )
    swept |= {key: [value] for key, value in changes.items() if key in swept} | more_swept
    base = merge_settings(base, changes)
    for key in {*base, *swept} & {*Search.model_fields} - {"seed"}:
        raise ConfigError(f"{key} belongs in the search section. Write search.{key}.")
    for key in (key for key, each in swept.items() if isinstance(each, str) and re.search(r"[,(]", each)):
        raise ConfigError(
            f"sweep.{key} is one text. Write a list as [a,b], and a range as {{loguniform: [low, high]}}."
        )
    for key in (*base, *swept):
        check_key(key)
    if not swept:
        raise ConfigError("There is nothing to sweep. Add a `sweep` section, or an override such as sweep.seed=[0,1].")
    if "out" in swept:
        raise ConfigError("out can't be swept: each trial gets a folder under it. Move it out of the sweep section.")
    grid = {key: values for key, each in swept.items() if (values := _grid_values(key, each)) is not None}
    draws = {key: _draw(key, each) for key, each in swept.items() if key not in grid}
    space = Space(base, grid, draws, _search(search | more_search))
    if space.search.samples > 1 and not draws:
        raise ConfigError("search.samples is set, but nothing is random. To repeat trials, sweep over seed.")
    if (count := space.search.samples * math.prod(map(len, grid.values()))) > _MOST_TRIALS:
        raise ConfigError(f"This sweep has {count:,} trials, and the most is {_MOST_TRIALS:,}. List fewer values.")
    return space


def plain(value: Any) -> Any:
    """Tune's searchers give NumPy's numbers."""
    return value.item() if hasattr(value, "item") else value


def _parted(settings: Mapping[str, Any]) -> tuple[dict[str, Any], ...]:
    parts: dict[str, dict[str, Any]] = {"": {}, "sweep": {}, "search": {}}
    for key, value in settings.items():
        section, _, rest = key.partition(".")
        if section not in ("sweep", "search"):
            parts[""][key] = value
        elif rest or isinstance(value, Mapping):
            parts[section] |= {rest: value} if rest else {str(name): each for name, each in value.items()}
        elif value is not None:
            example = "sweep.alg=[gpipe,stale]" if section == "sweep" else "search.samples=8"
            raise ConfigError(f"{section} is a section, not a value. Set one of its keys, as in {example}.")
    swept: dict[str, Any] = {}
    for key, value in flatten(parts["sweep"]).items():
        is_nested = key in ("lora", "generate") and isinstance(value, Mapping) and not {_GRID, "choice"} & {*value}
        swept |= {f"{key}.{name}": each for name, each in value.items()} if is_nested else {key: value}
    return parts[""], swept, parts["search"]


def _grid_values(key: str, value: Any) -> list[Any] | None:
    """None for something random."""
    value = value[_GRID] if isinstance(value, Mapping) and [*value] == [_GRID] else value
    if isinstance(value, Mapping) or hasattr(value, "sample"):
        return None
    if not (values := list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]):
        raise ConfigError(f"sweep.{key} lists no value. List at least one, or leave it out.")
    return [plain(each) for each in values]


def _draw(key: str, value: Any) -> Draw:
    if not isinstance(value, Mapping):  # one of Tune's own distributions
        return lambda draw: plain(value.sample(random_state=draw.getrandbits(32)))
    kinds, (kind, bounds) = [*_RANGES, "choice"], next(iter(value.items()), ("", None))
    if len(value) != 1 or kind not in kinds:
        raise ConfigError(
            f"sweep.{key} should be a list, or one of {', '.join(kinds)}, as in {{uniform: [0, 1]}}."
            + did_you_mean(str(kind), kinds) * (kind not in kinds)
        )
    if kind == "choice":
        choices = _grid_values(key, bounds) or [bounds]
        return lambda draw: choices[int(draw.random() * len(choices))]
    try:
        low, high = map(float, bounds if isinstance(bounds, list | tuple) else ())
    except (TypeError, ValueError, OverflowError):
        low = high = math.nan
    if not (math.isfinite(high - low) and low < high and (low > 0 or kind != "loguniform")):
        raise ConfigError(f"sweep.{key}: {kind} takes [low, high], with {'0 < ' * (kind == 'loguniform')}low < high.")
    return lambda draw: _RANGES[kind](draw, low, high)


def _search(settings: dict[str, Any]) -> Search:
    try:
        search = Search.model_validate({key: each for key, each in settings.items() if each is not None})
    except ValidationError as error:
        problem = error.errors()[0]
        if isinstance(cause := problem.get("ctx", {}).get("error"), ConfigError):
            raise cause from None
        reason = problem["msg"].replace("Input should", "it should")
        raise ConfigError(f"search.{problem['loc'][0]}={problem['input']} is not valid: {reason}.") from None
    if search.reduction < 2:
        raise ConfigError("search.reduction=1 would stop no trial. Set it to 2 or more.")
    if known_form(search.metric) is None:
        raise ConfigError(
            f"search.metric={search.metric} is not a metric.{did_you_mean(search.metric, KNOWN)} "
            f"Choose from: {', '.join(KNOWN)}."
        )
    if "scheduler" not in settings and (unused := search.model_fields_set & {"metric", "grace", "reduction"}):
        raise ConfigError(f"search.{min(unused)} is for early stopping, which is off. Set search.scheduler=asha.")
    return search
