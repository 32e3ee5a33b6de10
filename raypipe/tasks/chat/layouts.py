"""Turning a row's columns into a `Conversation`, or into a prompt and a completion that stay plain text."""

from dataclasses import replace
from typing import Any, NamedTuple

from raypipe.data.cells import as_text, is_missing, parse_nested
from raypipe.data.notes import Note, NoteCounts
from raypipe.data.records import ClassValue
from raypipe.data.roles import Row, RowFormat
from raypipe.errors import ConfigError
from raypipe.tasks.chat.conversation import ASSISTANT, SYSTEM, USER, Conversation, Turn
from raypipe.tasks.chat.messages import MessageReader, as_flag, holds_messages

MESSAGES_ROLE = "messages|conversations|conversation"
PROMPT_ROLE = "prompt|instruction|question"
COMPLETION_ROLE = "completion|response|output|answer"
INPUT_ROLE = "input|context"
LABEL_ROLE = "label|kto_tag"
CONTEXT_ROLES = ("system|system_prompt", "history", "tools", "functions", "images", "image")
_OPTIONAL = (*CONTEXT_ROLES, LABEL_ROLE)
DIALOGUE_FORMATS = (
    RowFormat.parse(MESSAGES_ROLE, optional=[*_OPTIONAL, "chosen"]),
    RowFormat.parse(PROMPT_ROLE, COMPLETION_ROLE, optional=[*_OPTIONAL, INPUT_ROLE, "chosen"]),
)
LATE_FORMATS = (
    RowFormat.parse("prompt=user", "completion=assistant", optional=_OPTIONAL),
    replace(RowFormat.parse(PROMPT_ROLE, "chosen", optional=[*_OPTIONAL, INPUT_ROLE]), is_suggested=False),
    replace(RowFormat.parse("chosen", optional=_OPTIONAL), is_suggested=False),
)
"""The formats that give way to a column of text: pairs by their speakers, and preference data."""
LONE_MESSAGE_FORMAT = RowFormat.parse("role", "text=content")
"""A row that may be one message of a chat, whose content would otherwise pass for a text."""
CHAT_COLUMNS = ("instruction", "user")
"""The names of a prompt's column that make its row a chat by default."""

_IMAGES_FIX = "Only task=image_text_to_text reads images"
_BAD_ANSWER = Note(
    "Dropped {count} whose label is false or 0, which marks a bad answer, first {where}. If the column means "
    "something else, set data.columns.label=null.",
    "row",
    is_warning=True,
    is_correction=True,
)
_UNKNOWN_LABEL = Note(
    "Learning {count} whose label is neither true nor false, first {where}. Write false for a bad answer, or set "
    "data.columns.label=null.",
    "row",
    is_warning=True,
)
_IGNORED_ROLE = Note("Ignored the column 'role' of {count}.", "row")
_CHOSEN = Note("Learning only the chosen answer of {count}.", "row", is_correction=True)
_REPLACED_ANSWER = Note("Predicting the last answer anew for {count} with one already.", "chat")
_CONTEXT_COLUMNS = Note("Put the system or history column into {count}.", "chat", is_correction=True)


class PlainCompletion(NamedTuple):
    """A prompt and its completion, which are joined as they are."""

    prompt: str
    completion: str


def is_marked_bad(row: Row, notes: NoteCounts) -> bool:
    """Return whether the row's label says that its answer is a bad one, and if so count the row as dropped."""
    label = row.values.get("label")
    flag = as_flag(label.names[label.number] if isinstance(label, ClassValue) else label)
    if flag is None and not is_missing(label):
        notes.add(_UNKNOWN_LABEL, row.where)
    if flag is False:
        notes.drop(_BAD_ANSWER, row.where)
    return flag is False


def refuse_lone_message(row: Row, notes: NoteCounts) -> None:
    """Refuse a row of text that is really one message of a chat."""
    if str(row.values.get("role")).strip().lower() in (SYSTEM, USER, ASSISTANT):
        raise ConfigError(
            f'{row.where} is a single message. Write each chat as one row, like {{"messages": [...]}}, or set '
            "data.columns.text=content to learn each message as a text."
        )
    notes.add(_IGNORED_ROLE, row.where, "role" in row.values)


def unwrap_request(row: Row) -> Row:
    """Return the row with its messages and tools as cells of their own, if its prompt is a request to OpenAI's API."""
    request = parse_nested(row.values.get("prompt"))
    if not isinstance(request, dict) or "messages" not in request:
        return row
    return Row(row.where, row.values | {"prompt": request["messages"], "tools": request.get("tools")})


def read_dialogue(
    row: Row, as_chat: bool, notes: NoteCounts, answer_role: str | None = None
) -> Conversation | PlainCompletion:
    """Return what a row holds. `as_chat` says whether a prompt and a completion of plain text become two turns.

    `answer_role` picks one answer of a pair. By default the answer is the completion, or else the chosen one.
    """
    where, values = row
    reader = MessageReader(where, notes, has_filled_keys=values["is_from_arrow"])
    leaves_out_rejected = answer_role is None and "completion" not in values
    answer_role = answer_role or ("completion" if "completion" in values else "chosen")
    answer = values.get(answer_role)

    _note_unused(row, ["images", "image"], _IMAGES_FIX, notes)
    if answer_role == "completion":
        _note_unused(row, ["chosen"], "Set data.columns.completion=chosen to learn it instead", notes)
    is_chat = "messages" in values or holds_messages(values.get("prompt"))
    # After a prompt of plain text, a completion that only looks like messages is text too.
    may_be_messages = is_chat or answer_role != "completion" or not isinstance(answer, str)
    turns = reader.read_turns(values.get("messages", values.get("prompt"))) if is_chat else []
    answer_turns = reader.read_turns(answer) if may_be_messages and holds_messages(answer) else None

    if is_chat:
        _note_unused(row, ["input"], "Put it into a message", notes)
    elif "prompt" not in values:
        if answer_turns is None:
            raise ConfigError(
                f"{where} has a chosen text but no prompt. Set data.columns.prompt=NAME, or data.columns.text=chosen "
                "to learn all of it."
            )
    elif as_chat or answer_turns is not None:
        prompt = _read_prompt(row)
        turns = [Turn(USER, prompt)] if prompt.strip() else []
    else:
        _note_unused(row, ["system", "history", "tools", "functions"], "Set data.as_chat=true to use it", notes)
        notes.add(_CHOSEN, where, leaves_out_rejected)
        return PlainCompletion(_read_prompt(row), as_text(answer, where, answer_role))

    if answer_turns is None and not is_missing(answer):
        answer_turns = [Turn(ASSISTANT, as_text(answer, where, answer_role), is_learnt=True)]
    turns = _add_context(turns, row, reader)
    if answer_turns and answer_role == "completion":
        turns = (_without_labels(turns) if is_chat else turns) + answer_turns
    elif answer_turns and not _repeats_the_end(turns, answer_turns):
        turns = _add_chosen(turns, answer_turns, where, answer_role)
        notes.add(_CHOSEN, where, leaves_out_rejected)
    elif "messages" not in values:
        turns = []  # there is no answer
    return Conversation(tuple(turns), _read_tools(row, reader))


def read_prompt(row: Row, as_chat: bool, notes: NoteCounts) -> Conversation | str:
    """Return what a row asks, for the model to answer. An answer at the end of its messages is left out."""
    where, values = row
    reader = MessageReader(where, notes, has_filled_keys=values["is_from_arrow"])
    _note_unused(row, ["images", "image"], _IMAGES_FIX, notes)
    if "messages" in values or holds_messages(values["prompt"]):
        _note_unused(row, ["input"], "Put it into a message", notes)
        turns = reader.read_turns(values.get("messages", values.get("prompt")))
    elif as_chat:
        prompt = _read_prompt(row)
        turns = [Turn(USER, prompt)] if prompt.strip() else []
    else:
        _note_unused(row, ["system", "history", "tools", "functions"], "Set data.as_chat=true to use it", notes)
        return _read_prompt(row)

    notes.add(_REPLACED_ANSWER, where, bool(turns) and turns[-1].role == ASSISTANT)
    while turns and turns[-1].role == ASSISTANT:
        turns.pop()
    return Conversation(tuple(turns and _add_context(turns, row, reader)), _read_tools(row, reader))


def _read_tools(row: Row, reader: MessageReader) -> tuple[dict[str, Any], ...]:
    return tuple(tool for role in ("tools", "functions") for tool in reader.read_tools(row.values.get(role)))


def _read_prompt(row: Row) -> str:
    prompt = as_text(row.values["prompt"], row.where, "prompt")
    extra_input = as_text(row.values.get("input"), row.where, "input")
    return f"{prompt}\n\n{extra_input}" if extra_input.strip() else prompt


def _note_unused(row: Row, roles: list[str], fix: str, notes: NoteCounts) -> None:
    for role in roles:
        if not is_missing(row.values.get(role)) and parse_nested(row.values[role]) != []:
            notes.add(Note(f"Ignored the {role} column of {{count}}, first {{where}}. {fix}.", "row", True), row.where)


def _without_labels(turns: list[Turn]) -> list[Turn]:
    return [replace(turn, is_learnt=False) for turn in turns]


def _repeats_the_end(turns: list[Turn], chosen: list[Turn]) -> bool:
    """Return whether a chosen answer only says again what the row's messages end with."""
    return turns[-len(chosen) :] == chosen


def _add_chosen(prompt: list[Turn], chosen: list[Turn], where: str, role: str) -> list[Turn]:
    """Return the turns of a prompt and its answer in the column of `role`, of which only the answer is learnt."""
    prompt = _without_labels(prompt)
    if chosen[0].role == ASSISTANT:
        if prompt and prompt[-1].role == ASSISTANT:
            raise ConfigError(
                f"{where} has a {role} answer, but its messages already end in another. Remove one of them, or set "
                f"data.columns.{'chosen' if role == 'chosen' else 'messages'}=null."
            )
        return prompt + chosen

    # It is a whole chat, which repeats the prompt or the end of it.
    answer_start = max((index + 1 for index, turn in enumerate(chosen) if turn.role == USER), default=0)
    repeated = _without_labels(chosen[:answer_start])
    while prompt and prompt[-1].role == ASSISTANT:  # another answer to the same prompt
        prompt = prompt[:-1]
    system = [turn for turn in prompt[:1] if turn.role == SYSTEM and repeated[:1] != [turn]]
    if _repeats_the_end(prompt, repeated):
        return prompt + chosen[answer_start:]
    if not all(turn in repeated for turn in prompt[len(system) :]):
        raise ConfigError(f"{where}: the {role} chat does not repeat the row's prompt. Correct one, or remove it.")
    return system + repeated + chosen[answer_start:]


def _add_context(turns: list[Turn], row: Row, reader: MessageReader) -> list[Turn]:
    """Put the row's system text and history before its turns, and join the system messages at the start."""
    system = as_text(row.values.get("system"), row.where, "system")
    history = _read_history(row.values.get("history"), reader)
    reader.notes.add(_CONTEXT_COLUMNS, row.where, bool(system.strip() or history))

    count = next((index for index, turn in enumerate(turns) if turn.role != SYSTEM), len(turns))
    system_turns = [Turn(SYSTEM, system)] * bool(system.strip()) + turns[:count]
    if len(system_turns) > 1:  # many templates take only one
        texts = dict.fromkeys(turn.content for turn in system_turns if turn.content.strip())
        extras = {key: value for turn in system_turns for key, value in turn.extras.items()}
        system_turns = [Turn(SYSTEM, "\n\n".join(texts), extras=extras)]
    return system_turns + history + turns[count:]


def _read_history(cell: Any, reader: MessageReader) -> list[Turn]:
    """Return the turns of Alpaca's history: pairs of a prompt and its answer, which is learnt."""
    pairs = [] if is_missing(cell) else parse_nested(cell)
    if isinstance(pairs, list) and all(isinstance(pair, dict) for pair in pairs):
        return reader.read_turns(pairs)
    if not isinstance(pairs, list) or not all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in pairs):
        raise ConfigError(
            f'{reader.where}: history should be a list like [["Hello", "Hi!"]], not {cell!r:.60}. Correct it, or set '
            "data.columns.history=null."
        )
    turns = []
    for prompt, answer in pairs:
        turns.append(Turn(USER, as_text(prompt, reader.where, "history")))
        turns.append(Turn(ASSISTANT, as_text(answer, reader.where, "history"), is_learnt=True))
    return turns
