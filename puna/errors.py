"""The errors that puna reports to its user."""


class PunaError(Exception):
    """A problem that the user can mend. The message is one line that names the cause."""


class OutOfMemoryError(PunaError):
    """The device, or the host, cannot hold what was asked for."""
