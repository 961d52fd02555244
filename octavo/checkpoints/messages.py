"""A conversation as its template receives it: checked, and copied into plain lists, dicts and scalars."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

Message: TypeAlias = Mapping[str, Any]  # with a "role" and a "content", as in transformers
Messages: TypeAlias = Sequence[Message]
Tools: TypeAlias = Sequence[Mapping[str, Any]]  # a JSON schema for each

OWN_ROLES = ("system", "developer", "assistant")  # what the others say comes from outside the application
MAX_DEPTH = 100


class Conversation(NamedTuple):
    messages: list[dict[str, Any]]
    tools: list[dict[str, Any]] | None = None

    def rewritten(self, rewrite: Callable[[str], str]) -> "Conversation":
        """A copy in which `rewrite` has had every text that a user or a tool wrote, keys too."""

        def visit(value: Any) -> Any:
            if isinstance(value, dict):
                return {visit(key): visit(item) for key, item in value.items()}
            if isinstance(value, list):
                return [visit(item) for item in value]
            return rewrite(value) if isinstance(value, str) else value

        messages = [message if message["role"] in OWN_ROLES else visit(message) for message in self.messages]
        return self._replace(messages=messages)


def is_conversation(prompt: object) -> bool:
    """Whether a prompt is meant as messages, be they well formed or not."""
    return isinstance(prompt, list | tuple) and bool(prompt) and isinstance(prompt[0], Mapping)


def checked_text(op: str, name: str, text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"{op}: {name} is not valid Unicode at character {error.start}") from None
    return text


def conversation_of(op: str, messages: Messages, tools: Tools | None) -> Conversation:
    for index, message in enumerate(messages):
        _check_message(op, f"messages[{index}]", message)
    if tools is not None and not (
        isinstance(tools, list | tuple) and all(isinstance(tool, Mapping) for tool in tools)
    ):
        raise TypeError(
            f"{op}: tools must be a list of JSON schemas, each a mapping; "
            "transformers.utils.get_json_schema makes one from a function"
        )
    return Conversation(_plain(op, "messages", messages), _plain(op, "tools", tools))


def _check_message(op: str, name: str, message: object) -> None:
    if not isinstance(message, Mapping):
        raise TypeError(f"{op}: {name} must be a mapping with a role and a content; got {message!r:.80}")
    role = message.get("role")
    if not isinstance(role, str) or not role:
        raise ValueError(f"{op}: {name} needs a role, such as 'user'; got {role!r}")
    content = message.get("content")
    if content is None and not message.get("tool_calls"):
        raise ValueError(f"{op}: {name} has no content")
    if role in ("system", "user") and not isinstance(content, str | list | tuple):
        raise TypeError(f"{op}: the content of {name} must be text or a list of parts; got {content!r:.80}")


def _plain(op: str, name: str, value: Any, depth: int = 0) -> Any:
    """A copy of what JSON could hold. No other object may reach a template, which could call its methods."""
    if depth > MAX_DEPTH:
        raise ValueError(f"{op}: {name:.40}... is nested more than {MAX_DEPTH} deep")
    if isinstance(value, Mapping):
        return {
            _key(op, name, key): _plain(op, f"{name}[{key!r}]", item, depth + 1)
            for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        return [_plain(op, f"{name}[{index}]", item, depth + 1) for index, item in enumerate(value)]
    if isinstance(value, str):
        return checked_text(op, name, str.__str__(value))  # the text itself, even of an enum's member
    if value is None or isinstance(value, int | float):
        return value
    raise TypeError(f"{op}: {name} must be text, a number, a list or a mapping; got {type(value).__name__}")


def _key(op: str, name: str, key: Any) -> str | int:
    if not isinstance(key, str | int):
        raise TypeError(f"{op}: the keys of {name} must be text or integers; got {key!r:.80}")
    return _plain(op, f"a key of {name}", key)
