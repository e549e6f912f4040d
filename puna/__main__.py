"""`python -m puna`"""

import sys

from puna.cli import program

sys.exit(program())
