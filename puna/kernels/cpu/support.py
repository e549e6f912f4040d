"""What the protocol allows and this backend cannot run. It is refused by name, never ignored."""

from puna.errors import PunaError


class UnsupportedError(PunaError):
    def __init__(self, feature: str) -> None:
        super().__init__(f"the CPU backend does not support {feature}")
