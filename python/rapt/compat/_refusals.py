"""Saying by name what a door does not have."""

from typing import NoReturn


def refuse(door: str, what: str) -> NoReturn:
    raise ValueError(f"Rapt's {door} door does not support {what}")


def refuse_given(door: str, **arguments: object) -> None:
    """Raises for the first argument that is not None."""
    for name, value in arguments.items():
        if value is not None:
            refuse(door, f"{name}: leave it at its default")
