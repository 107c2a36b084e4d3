"""Saying by name what a door does not have."""


def refuse_given(door: str, **arguments: object) -> None:
    """Raises for the first argument that is not None."""
    for name, value in arguments.items():
        if value is not None:
            raise ValueError(f"Rapt's {door} door does not support {name}: leave it at its default")
