"""python -m tests.benchmarks [NAME...]: speed and memory, as a Markdown table."""

import argparse
import tempfile
from importlib import import_module
from pathlib import Path

from tests.benchmarks.harness import Benchmark

MODULES = sorted(path.stem for path in Path(__file__).parent.glob("[a-z]*.py") if path.stem != "harness")
CASES = {
    name.removeprefix("bench_"): case
    for module in MODULES
    for name, case in vars(import_module(f"tests.benchmarks.{module}")).items()
    if name.startswith("bench_")
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(CASES)}; by default all")
parser.add_argument("--repeats", type=int, default=3)
parser.add_argument("--keep", type=Path, help="a directory in which inputs are kept for the next run")
arguments = parser.parse_args()
if unknown := set(arguments.names) - CASES.keys():
    parser.error(f"there is no benchmark {unknown.pop()}")
with tempfile.TemporaryDirectory() as scratch:
    (directory := arguments.keep or Path(scratch)).mkdir(exist_ok=True)
    print("| Job | Time | Peak memory | Against |\n|---|---|---|---|")
    for name in arguments.names or CASES:
        CASES[name](Benchmark(directory.absolute(), arguments.repeats))
