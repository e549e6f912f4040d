"""The parts of compare-commits. They import nothing from puna, whose working tree may be half edited."""


class ComparisonError(Exception):
    """A problem that the user can mend, in one line."""
