"""`python -m puna`"""

import sys

from puna.cli import main

sys.exit(main())
