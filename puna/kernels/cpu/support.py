"""What the protocol allows and this backend cannot run. It is refused by name, never ignored."""

from puna.errors import PunaError
from puna.kernels.backend import Attention


class UnsupportedError(PunaError):
    def __init__(self, feature: str) -> None:
        super().__init__(f"the CPU backend does not support {feature}")


def check_attention(attention: Attention) -> None:
    for feature in "window", "softcap", "slopes", "sinks":
        if getattr(attention, feature):
            raise UnsupportedError(f"attention with {feature}")
    for kind in attention.key_type, attention.value_type:
        if kind.name != "f16":
            raise UnsupportedError(f"a {kind.name} cache")
