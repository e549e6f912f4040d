"""`own_code.py FOLDER ARGUMENTS` is `python -m puna ARGUMENTS`, but fails unless puna came from FOLDER.

An installed puna, above all an editable one, could otherwise be timed in place of either side.
"""

import runpy
import sys
from pathlib import Path

if __name__ == "__main__":
    folder = Path(sys.argv.pop(1)).resolve()
    sys.path.insert(0, str(folder))
    try:
        runpy.run_module("puna", run_name="__main__", alter_sys=True)
    finally:
        for name, module in list(sys.modules.items()):
            file = getattr(module, "__file__", None) if name.partition(".")[0] == "puna" else None
            if file and not Path(file).resolve().is_relative_to(folder):
                sys.exit(f"{name} was imported from {file}, not from the revision under test")
