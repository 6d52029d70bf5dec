"""Time proxygen, the stock baseline and the tuned baseline in turn, on a GPU if there is one."""

import argparse
import tempfile
from pathlib import Path

from benchmarks.cases import SUITES
from benchmarks.harness import COLUMNS, print_header, run_case

CASES = {name: case for suite in SUITES.values() for name, case in suite.items()}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "names", nargs="*", default=["networks", "data"], help=", ".join([*SUITES, *CASES])
    )
    parser.add_argument("--repeats", type=int, default=3, help="of short jobs, after the first run")
    options = parser.parse_args()
    print_header(*COLUMNS)
    for name in options.names:
        for case in SUITES.get(name) or [name]:
            with tempfile.TemporaryDirectory() as scratch:
                root = Path(scratch)
                run_case(CASES[case](root), root / "results", options.repeats)
