"""Measure jaxmem, compare two runs, and put a run's tables into the manual."""

import argparse
import importlib
import json
import os
from pathlib import Path

from benchmarks import tables

# The module that defines each benchmark. Only those that are asked for need their libraries.
HOMES = {
    "estimates": "estimates",
    "cards": "estimates",
    "workloads": "shrinking",
    "programs": "shrinking",
    "libraries": "shrinking",
    "unrolled": "shrinking",
    "second_order": "second_order",
    "measured": "speed",
    "on_paper": "speed",
    "scans": "loops",
    "pairs": "loops",
    "numpyro_workflow": "numpyro_workflow",
    "numpyro_runs": "numpyro_runs",
    "guarded_scripts": "guard",
    "guard_overhead": "guard",
}


def run(options: argparse.Namespace) -> None:
    from benchmarks.measuring import in_fresh_process

    if unknown := {*options.names} - HOMES.keys():
        raise SystemExit(f"There is no benchmark {min(unknown)}. There are: {', '.join(HOMES)}.")
    for name in options.names or HOMES:
        module = importlib.import_module(f"benchmarks.{HOMES[name]}")
        table = in_fresh_process(tables.measure, getattr(module, name))
        known = read(options.output) if options.output.exists() else {}
        options.output.write_text(json.dumps(known | {name: table}, indent=1) + "\n")


def compare(options: argparse.Namespace) -> None:
    old, new = read(options.old), read(options.new)
    for name in filter(old.__contains__, new):
        print(f"{name}, new over old\n\n{tables.markdown(tables.ratios(old[name], new[name]))}\n")


def publish(options: argparse.Namespace) -> None:
    page = tables.PAGE.read_text(encoding="utf-8")
    tables.PAGE.write_text(tables.filled_in(page, read(tables.PUBLISHED)), encoding="utf-8")


def read(path: Path) -> dict[str, tables.Table]:
    return json.loads(path.read_bytes())


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    own = commands.add_parser("run", help="measure, and write the tables to a JSON file")
    own.add_argument("names", nargs="*", metavar="NAME", help=f"default: {', '.join(HOMES)}")
    own.add_argument("-o", "--output", type=Path, required=True, help="its other tables are kept")
    own.set_defaults(command=run)
    own = commands.add_parser("compare", help="print each figure of NEW over that of OLD")
    own.add_argument("old", type=Path, metavar="OLD")
    own.add_argument("new", type=Path, metavar="NEW")
    own.set_defaults(command=compare)
    own = commands.add_parser("publish", help="put benchmarks/results.json into the manual")
    own.set_defaults(command=publish)
    options = parser.parse_args()
    os.environ["KERAS_BACKEND"] = "jax"
    options.command(options)


if __name__ == "__main__":
    main()
