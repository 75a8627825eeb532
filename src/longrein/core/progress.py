"""How a job tells whoever is watching how far it has come. Only the CLI prints."""


class Progress:
    """Ignores all that it hears. The CLI's subclass draws it."""

    def count(self, activity: str, done: int, total: int) -> None:
        """`done` of `total` units of an activity, such as building images, have ended."""
