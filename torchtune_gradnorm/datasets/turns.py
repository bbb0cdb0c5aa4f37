"""What a row means: its turns, and which of them are trained on."""

import functools
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from torchtune.data import Message, validate_messages

from torchtune_gradnorm.data_files import Repeated
from torchtune_gradnorm.parsing import refusal

Turn = tuple[str, str, bool]  # A role, its text, and whether it is trained on.
Fields = dict[str, Any]

PROMPT_KEYS = ("instruction", "question", "prompt", "input")
ANSWER_KEYS = ("answer", "completion", "response", "output")
_CONVERSATION_KEYS = ("messages", "conversations", "conversation")
_SYSTEM_KEYS = ("system", "system_prompt", "system_message")
_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot", "ai"), "assistant"),
}
_TEXT_PARTS = ("text", "input_text", "output_text")

_WEIGHTS = ("weight", "loss_weight", "sample_weight", "loss_scale", "loss_mask", "step_loss_mask")
# For each spelling of a turn's mask, the value that means "train on it".
_TRAINED_IF = {
    **dict.fromkeys((*_WEIGHTS, "train", "training", "trainable", "loss", "learn", "label"), True),
    **dict.fromkeys(("masked", "mask"), False),
}
_VERDICTS = ("label", "kto_tag", "desirable", "correct", "is_correct")
_BAD = ("bad", "negative", "rejected", "undesirable", "incorrect", "wrong", "-1", "-1.0")
# What we cannot give a model, wherever it stands.
_NOT_TEXT = {
    **dict.fromkeys(("tools", "functions", "tool_calls", "function_call"), "tool use"),
    **dict.fromkeys(("image", "images", "image_url", "image_path"), "an image"),
    **dict.fromkeys(("audio", "audios", "video", "videos"), "sound or video"),
}
_UNFIT_IN_ROW = _NOT_TEXT | {
    **dict.fromkeys(("chosen", "rejected", "rejected_response"), "a preference pair"),
    **dict.fromkeys(("mask", "train_on_input", "train_on_inputs"), "a mask for the whole row"),
    "documents": "documents for a chat template",
}
_UNFIT_IN_TURN = _NOT_TEXT | {
    **dict.fromkeys(("tool_call_id", "ipython"), "tool use"),
    **dict.fromkeys(("reasoning", "reasoning_content", "thinking"), "reasoning beside the text"),
    **dict.fromkeys(("train_detail", "training_detail"), "a mask for part of a turn"),
}
_CHECKED_IN_ROW = frozenset((*_UNFIT_IN_ROW, *_VERDICTS, *_WEIGHTS, "train"))
_CHECKED_IN_TURN = frozenset((*_UNFIT_IN_TURN, *_TRAINED_IF, "eot"))


class RowFormat:
    """Reads rows as `data_files.read_rows` gives them. A `ValueError` says what is wrong."""

    def __init__(self, column_map: Mapping[str, str], ignore_fields: Collection[str]) -> None:
        self._columns = {_word(side): _word(name) for side, name in column_map.items()}
        if not (set(self._columns) <= {"input", "output"} or set(self._columns) == {"messages"}):
            fix = "give input and output, or messages alone."
            raise refusal("dataset.column_map", dict(column_map), fix)
        self._ignored = set(map(_word, ignore_fields))
        self._checked = _CHECKED_IN_ROW - set(self._columns.values())
        if "output" in self._columns:  # The user has said which of a pair to train on.
            self._checked -= {"chosen", "rejected", "rejected_response"}

    def turns(self, row: Any) -> list[Turn]:
        fields = self._fields(row, "expected an object in braces; put one on each line.")
        if not self._checked.isdisjoint(fields):
            _refuse_unfit_row({key: fields[key] for key in fields if key in self._checked})
        key = self._conversation_key(fields)
        turns = self._conversation(fields, key) if key else self._prompt_and_answer(fields)
        if "history" in fields and not _is_empty(fields["history"]):
            start = int(turns[0][0] == "system") if turns else 0
            turns[start:start] = self._history(fields["history"])
        for name in _SYSTEM_KEYS:
            # An empty `system` beside a prompt turns the tokenizer's own system prompt off.
            if name in fields and (not _is_empty(fields[name]) or (name, key) == ("system", None)):
                _add_system(turns, name, _text(name, fields[name]))
        _check_order(tuple([role for role, _, _ in turns]))
        return turns

    def _fields(self, value: Any, otherwise: str) -> Fields:
        if not isinstance(value, dict):
            raise ValueError(otherwise)
        if self._ignored:
            return {key: field for key, field in value.items() if key not in self._ignored}
        return value

    def _conversation_key(self, fields: Fields) -> str | None:
        if self._columns:
            return self._columns.get("messages")
        for key in _CONVERSATION_KEYS:
            if key in fields and (key == "messages" or isinstance(fields[key], list)):
                return key
        return None

    def _conversation(self, fields: Fields, key: str) -> list[Turn]:
        turns = self._messages(key, fields.get(key))
        is_open = not turns or turns[-1][0] != "assistant"
        for name in ("context", *(ANSWER_KEYS if is_open else ())):
            if name in fields and not _is_empty(fields[name]):
                raise _unfit(name, f"stands beside `{key}`", "move it into a turn")
        return turns

    def _prompt_and_answer(self, fields: Fields) -> list[Turn]:
        names = self._names(fields, "input", PROMPT_KEYS)
        [answer_name] = self._names(fields, "output", ANSWER_KEYS)
        prompt, answer = fields[names[0]], fields[answer_name]
        context = None if "input" in self._columns else fields.get("context")
        if len(names) == 1 and _is_conversation(prompt) and _is_empty(context):
            turns = _as_context(self._messages(names[0], prompt))
        else:
            text = _text(names[0], prompt)
            if len(names) == 2:  # Alpaca's format.
                text = f"{text}\n\n{_text('input', fields['input'])}".rstrip()
            if context:  # Dolly's format.
                text = f"{text}\n\n{_text('context', context)}"
            turns = [("user", text, False)]
        if _is_conversation(answer):
            return turns + self._messages(answer_name, answer)
        return [*turns, ("assistant", _text(answer_name, answer), True)]

    def _names(self, fields: Fields, side: str, usual: Sequence[str]) -> list[str]:
        names = [self._columns[side]] if side in self._columns else usual
        found = [name for name in names if name in fields]
        if len(found) != 1 and found != ["instruction", "input"]:
            raise ValueError(
                f"it has values for {list(fields)}, and needs exactly one of {list(names)}; "
                f"fill it in, or name it with dataset.column_map.{side}=KEY."
            )
        return found

    def _history(self, history: Any) -> list[Turn]:
        if _is_conversation(history):
            return _as_context(self._messages("history", history))
        if not isinstance(history, list) or not all(
            isinstance(pair, list) and len(pair) == 2 for pair in history
        ):
            raise _unfit(
                "history", "is no list of [prompt, answer] pairs or messages", "make it so"
            )
        return [
            (role, _text("history", text), False)
            for pair in history
            for role, text in zip(("user", "assistant"), pair, strict=True)
        ]

    def _messages(self, key: str, messages: Any) -> list[Turn]:
        fix = f"`{key}` needs a list of objects, each with a role and its content."
        if not isinstance(messages, list):
            raise ValueError(fix)
        return [self._turn(self._fields(message, fix)) for message in messages]

    def _turn(self, fields: Fields) -> Turn:
        mask = None if _CHECKED_IN_TURN.isdisjoint(fields) else _mask(fields)
        name = _word(fields.get("role", fields.get("from")))
        if name not in _ROLES:
            raise ValueError(
                f"a turn's `role` is {name[:30]}, and each message needs text and one of the roles "
                "system, user, assistant; correct it, or remove the row."
            )
        key = "value" if "value" in fields and "content" not in fields else "content"
        role, content = _ROLES[name], fields.get(key)
        if isinstance(content, list):
            fix = f"`{key}` needs text, or a list of text parts."
            content = "".join([_part(self._fields(part, fix)) for part in content])
        return role, _text(key, content), role == "assistant" if mask is None else mask


def _word(value: object) -> str:
    return str(value).strip().lower()


def _boolean(value: object) -> bool | None:
    word = _word(value)
    try:
        return {0.0: False, 1.0: True}.get(float(word))
    except ValueError:
        return {"true": True, "yes": True, "false": False, "no": False}.get(word)


def _is_empty(value: Any) -> bool:
    """Tables fill the gaps in a column with these."""
    return not value or (isinstance(value, str) and _word(value) in ("", "[]", "{}", "null"))


def _is_conversation(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)


def _as_context(turns: list[Turn]) -> list[Turn]:
    return [(role, text, False) for role, text, _ in turns]


def _text(key: str, value: Any) -> str:
    if isinstance(value, Repeated):
        raise ValueError(f"`{key}` is given twice; keep one.")
    if not isinstance(value, str):
        raise ValueError(f"`{key}` needs text; put it in quotes, or remove the row.")
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise ValueError(
            f"`{key}` holds \\u{ord(value[error.start]):x}, which is half of a character such as "
            "an emoji; complete it or remove it."
        ) from None
    return value


def _part(fields: Fields) -> str:
    if (kind := _word(fields.get("type", "text"))) not in _TEXT_PARTS:
        raise ValueError(f"`content` has a part of type {kind[:30]}, not text; remove the row.")
    if _mask(fields) is not None:
        key = next(key for key in fields if key in _TRAINED_IF)
        raise _unfit(key, "is a mask for part of a turn, which we cannot apply", "set it on turns")
    return _text("text", fields.get("text", fields.get("content")))


def _mask(fields: Fields) -> bool | None:
    """Whether a turn is trained on, if it says so."""
    _refuse_filled(fields, _UNFIT_IN_TURN)
    if _boolean(fields.get("eot")) is False:
        raise _unfit("eot", "leaves a turn open, which we cannot do")
    marks = {}
    for key, value in fields.items():
        if key in _TRAINED_IF and value != "":
            # Some tools write `mask: 1` for a turn to train on, and others for one to leave out.
            if key == "mask" and _word(value) not in ("true", "false"):
                raise _unfit(key, "could mean either", "write `weight` as 0 or 1")
            if (flag := _boolean(value)) is None:
                raise _unfit(key, "is neither 0 nor 1, and we cannot weight turns", "use 0 or 1")
            marks[key] = flag == _TRAINED_IF[key]
    if len(set(marks.values())) > 1:
        raise ValueError(
            f"a turn's {' and '.join(f'`{key}`' for key in marks)} disagree; keep one."
        )
    return next(iter(marks.values()), None)


def _refuse_unfit_row(fields: Fields) -> None:
    _refuse_filled(fields, _UNFIT_IN_ROW)
    for key, value in fields.items():
        if key in _VERDICTS:
            if _boolean(value) is False or _word(value) in _BAD or isinstance(value, Repeated):
                raise _unfit(key, "marks the answer as bad, and training would teach it")
        elif key not in _UNFIT_IN_ROW and value != "" and not _boolean(value):
            raise _unfit(key, "weights or masks the whole row, which we cannot do")


def _refuse_filled(fields: Fields, unfit: Mapping[str, str]) -> None:
    for key, value in fields.items():
        if key in unfit and not _is_empty(value):
            raise _unfit(key, f"holds {unfit[key]}, which this reader cannot train on")


def _unfit(key: str, cause: str, fix: str = "remove such rows") -> ValueError:
    return ValueError(
        f"`{key}` {cause}; {fix}, or pass over the field with dataset.ignore_fields=[{key}]."
    )


def _add_system(turns: list[Turn], key: str, text: str) -> None:
    if not turns or turns[0][0] != "system":
        turns.insert(0, ("system", text, False))
    elif not turns[0][1].strip():
        turns[0] = ("system", text, False)
    elif text.strip() not in ("", turns[0][1].strip()):
        raise _unfit(key, "differs from the row's other system prompt", "keep one")


@functools.lru_cache(maxsize=1024)
def _check_order(roles: tuple[str, ...]) -> None:
    try:
        validate_messages([Message(role, "") for role in roles])
    except ValueError as error:
        raise ValueError(f"{error}; correct the turns, or remove the row.") from None
