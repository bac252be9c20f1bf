"""`python -m tsdehaze.learn`: the training command for hosts with only torch, NumPy and Pillow."""

import argparse
import sys
from pathlib import Path

from tsdehaze.core.errors import TsdehazeError
from tsdehaze.learn.recipe import read_recipe
from tsdehaze.learn.training import train_network


def main() -> None:
    parser = argparse.ArgumentParser("python -m tsdehaze.learn", description="The same as `tsdehaze train`.")
    parser.add_argument("recipe", type=Path)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--pairs", type=Path, action="append", default=[])
    parser.add_argument("--veils", type=Path, action="append", default=[])
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--overwrite", action="store_true")
    arguments = parser.parse_args()
    try:
        train_network(
            read_recipe(arguments.recipe, arguments.set),
            arguments.data,
            arguments.out,
            pair_directories=arguments.pairs,
            veil_directories=arguments.veils,
            device=arguments.device,
            overwrite=arguments.overwrite,
            log_callback=lambda entry: print(entry, flush=True),
        )
    except TsdehazeError as error:
        sys.exit(f"Error: {error}")


if __name__ == "__main__":
    main()
