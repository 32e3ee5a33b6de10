"""What settings are made of: the types of their values, their traits, and the base class of a section."""

import codecs
import os
from enum import Enum, auto
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Field,
    JsonValue,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    model_validator,
)

from raypipe.errors import ConfigError
from raypipe.messages import did_you_mean

MAX_WEIGHT = 10_000
"""The most passes over a training source in one epoch."""


class Trait(Enum):
    """A property of a setting, given in its `Annotated` type. `keys_with` lists the settings that have one.

    A setting with no trait defines the run: a resumed run must repeat it, and it tells one trial from another.
    """

    OPERATIONAL = auto()
    """It says where and how the run executes, and not which run it is. A resumed run may change it."""
    RUN_LENGTH = auto()
    """A resumed run may raise it."""
    STOPPING = auto()
    """It chooses the step at which the run stops, or that it exports. A resumed run may change it."""
    KEPT_ON_RESUME = auto()
    """Its default depends on the model or the hardware. A resumed run that leaves it unset keeps the stored value."""
    DEVICES = auto()
    """It chooses the devices."""
    LAYOUT = auto()
    """It says how the model lies on the devices, so its stored value is dropped when those change."""
    CHANGES_EXAMPLES = auto()
    """It changes how rows become examples, so it is in the key of their cache."""
    TRAINING_ONLY = auto()
    """It has no effect on preparing the model and the data, so trials that differ in it share that work."""
    CHANGES_SCORES = auto()
    """It changes the result of an evaluation. `raypipe eval RUN` may set it, and records those scores apart."""
    VERBATIM = auto()
    """Its override is text, and is not parsed as YAML: `out=007` is the folder 007 and not the number 7."""
    POOLED_IN_REPORTS = auto()
    """Runs that differ in it may share a group of a report, with no warning."""
    EVAL_MAY_CHANGE = auto()
    """`raypipe eval RUN` may set it, and the scores stay the same. DEVICES and LAYOUT imply this."""


class Section(BaseModel):
    """A frozen group of settings. The docstring under each field is its help text."""

    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True)

    def explicit_settings(self) -> dict[str, Any]:
        """Return the fields that were given a value, without those that have their default."""
        return {name: getattr(self, name) for name in self.model_fields_set}

    def with_changes(self, **changes: Any) -> Self:
        """Return a validated copy with other values for some fields. Raise `ConfigError` if it is not valid."""
        try:
            return type(self).model_validate(self.explicit_settings() | changes)
        except ValidationError as error:
            problem = error.errors()[0]
            cause = problem.get("ctx", {}).get("error")
            if isinstance(cause, ConfigError):
                raise cause from None
            key = problem["loc"][0]
            raise ConfigError(f"{key}={problem['input']!a} is not valid: {problem['msg']}. Choose another.") from None

    def get(self, key: str) -> Any:
        """Return the value of a dotted key, such as "data.max_length"."""
        value: Any = self
        for name in key.split("."):
            value = getattr(value, name)
        return value


class Options(Section):
    """A mapping that counts as one setting, as `lora` does."""

    key: ClassVar[str]
    """The name of that setting, for messages."""

    @model_validator(mode="before")
    @classmethod
    def _check_names(cls, settings: Any) -> Any:
        if not isinstance(settings, dict):
            return settings
        for name in settings:
            if name not in cls.model_fields:
                raise ConfigError(
                    f"{cls.key}.{name} is not a setting.{did_you_mean(str(name), cls.model_fields)} "
                    f"The keys of {cls.key} are: {', '.join(cls.model_fields)}."
                )
        return settings


class WrittenInt(int):
    """An integer that remembers how it was written: as a label, 007 is not 7."""

    text: str

    def __new__(cls, text: str) -> "WrittenInt":
        number = super().__new__(cls, text)
        number.text = str(text)
        return number


class StoredLabels(list[str]):
    """The class names that a run recorded. They are taken as they are: ImageNet has two classes called crane."""


def switch(on: Any, off: Any) -> BeforeValidator:
    """Return a validator for a setting that also takes true and false, which stand for `on` and `off`."""

    def convert(value: Any) -> Any:
        if isinstance(value, bool | str):
            if str(value).lower() in ("true", "yes", "on"):
                return on
            if str(value).lower() in ("false", "no", "off"):
                return off
        return value

    return BeforeValidator(convert)


def _refuse_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("it should be a number")
    return value


def _require_units(sizes: int | list[int]) -> int | list[int]:
    smallest = int(min(_wrap_in_list(sizes)))
    if smallest < 1000:
        raise ValueError(f"that is {smallest} bytes. Add the unit, as in {smallest}GiB")
    return sizes


def _path_to_text(value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value


def _auto_to_none(value: Any) -> Any:
    if value == "auto":
        return None
    return value


def _wrap_in_list(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return value
    return [value]


def _wrap_text_in_list(value: Any) -> Any:
    if isinstance(value, str):
        return [value]
    return value


def _to_name(value: Any) -> Any:
    """Turn a number into the text that the user wrote, and strip the space around a name."""
    if isinstance(value, WrittenInt):
        return value.text
    if isinstance(value, str | int | float):
        return str(value).strip()
    return value


def _check_sources(value: Any, validate: ValidatorFunctionWrapHandler) -> Any:
    """Validate one source, a list of them, or a mapping from each to its weight, with a message for each mistake."""
    if not isinstance(value, list | tuple | dict):
        return validate(value)
    if not value:
        raise ValueError("it should name at least one source")
    for location in value:
        if not isinstance(location, str | os.PathLike) or not location:
            raise ValueError(f"{location!r:.40} is not the name of a source. Write [a.jsonl, b.csv] or {{a.jsonl: 2}}")
    if not isinstance(value, dict):
        return validate(value)
    for location, weight in value.items():
        try:
            validate({location: weight})
        except ValidationError:
            raise ValueError(
                f"the weight of {location} should be a number above 0 and up to {MAX_WEIGHT:,}, after a colon and a "
                "space, as in {a.jsonl: 2, b.csv: 0.5}"
            ) from None
    return validate(value)


def _keep_stored_labels(value: Any, validate: ValidatorFunctionWrapHandler) -> Any:
    if isinstance(value, StoredLabels):
        return value
    return validate(value)


def _to_encoding(value: Any) -> str:
    """Return Python's own name for a text encoding, so that two spellings of it name the same run."""
    try:
        "".encode(str(value))  # raises for codecs that are not text encodings, such as base64
        return codecs.lookup(str(value)).name
    except (LookupError, ValueError):
        raise ValueError("it should be the name of an encoding, such as utf-8, cp1251 or shift_jis") from None


def _to_delimiter(value: Any) -> str:
    names = {"tab": "\t", "\\t": "\t", "comma": ",", "semicolon": ";", "space": " "}
    character = names.get(str(value).lower(), str(value))
    if len(character) != 1 or character in '"\r\n':
        raise ValueError("it should be tab, or one character other than a quote or a line break")
    return character


Auto = BeforeValidator(_auto_to_none)
"""Lets a setting take `auto`, which becomes None: raypipe then chooses the value."""

Real = Annotated[float, Field(allow_inf_nan=False), BeforeValidator(_refuse_boolean)]
NonNegative = Annotated[Real, Field(ge=0)]
Positive = Annotated[NonNegative, Field(gt=0)]
Fraction = Annotated[NonNegative, Field(lt=1)]
NonNegativeInt = Annotated[int, Field(ge=0, lt=2**63), BeforeValidator(_refuse_boolean)]
Count = Annotated[NonNegativeInt, Field(ge=1)]
AtLeastTwo = Annotated[NonNegativeInt, Field(ge=2)]
Bytes = Annotated[ByteSize, Field(gt=0), BeforeValidator(_refuse_boolean)]
BytesByStage = Annotated[Bytes | Annotated[list[Bytes], Field(min_length=1)], AfterValidator(_require_units)]
Text = Annotated[str, Field(min_length=1), BeforeValidator(_path_to_text)]
Sources = Annotated[
    Text | list[Text] | dict[Text, Annotated[Positive, Field(le=MAX_WEIGHT)]], WrapValidator(_check_sources)
]
ModuleNames = Annotated[list[Text], BeforeValidator(_wrap_in_list)]
Cuts = Annotated[list[str], BeforeValidator(_wrap_text_in_list)]
TokenList = Annotated[list[Text], BeforeValidator(_wrap_text_in_list)]
TrackerNames = Annotated[list[Literal["tensorboard", "wandb", "mlflow"]], BeforeValidator(_wrap_text_in_list)]
Name = Annotated[str, Field(min_length=1), BeforeValidator(_to_name)]
ProcessorSettings = dict[Text, JsonValue]
EvalSetName = Annotated[str, Field(pattern=r"^\w[\w-]*$"), BeforeValidator(_to_name)]
ClassNameList = Annotated[list[Name], Field(min_length=2), WrapValidator(_keep_stored_labels)]
Encoding = Annotated[str, BeforeValidator(_to_encoding)]
Delimiter = Annotated[str, BeforeValidator(_to_delimiter)]
