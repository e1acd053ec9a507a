"""Printing users' text, such as file and class names, without letting it control the terminal."""

import re

# Control characters, line separators and bidirectional overrides.
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")
_MAX_ERROR_LENGTH = 300


def escape_controls(text: str) -> str:
    """Write each control character, tabs and newlines included, as a Python escape."""
    return _CONTROL_CHARACTERS.sub(lambda match: ascii(match[0])[1:-1], text)


def summarize_error(error: BaseException) -> str:
    """Return the start of another library's message, on one line and with no final full stop."""
    return " ".join(str(error).split())[:_MAX_ERROR_LENGTH].rstrip(".")


def escape_lines(text: str) -> str:
    """Like `escape_controls`, for a message of several lines."""
    return "\n".join(map(escape_controls, text.split("\n")))
