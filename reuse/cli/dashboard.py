"""`chunkreuse-dashboard`: each comparison as a W&B summary run, and a workspace that lays it out."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

import wandb

from chunkreuse.cli.common import exit_status
from chunkreuse.cli.comparisons import add_arguments, read_comparisons
from chunkreuse.errors import InputError
from chunkreuse.experiment.settings import WandbSettings
from chunkreuse.report.comparison import Comparison
from chunkreuse.report.sections import sections
from chunkreuse.report.workspace import publish


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="chunkreuse-dashboard", description="Copy a report to W&B.")
    add_arguments(parser)
    parser.add_argument("--out", required=True, type=Path, metavar="OUT_DIR", help="for W&B's local files")
    parser.add_argument("--online", action="store_true", help="upload the runs and save the workspaces")
    parser.add_argument("--project", help="default: the one in the jobs' config")
    parser.add_argument("--entity", help="default: the one in the jobs' config, or your own")
    arguments = parser.parse_args(argv)
    try:
        if not find_spec("wandb_workspaces"):
            raise InputError("this needs wandb-workspaces: install chunkreuse with its [dashboard] extra")
        comparisons, presentation = read_comparisons(arguments)
        planned = [(each, _destination(each, arguments)) for each in comparisons]
        out = arguments.out.expanduser().resolve()
        out.mkdir(parents=True, exist_ok=True)
        # Tables are staged elsewhere otherwise, and lost when the folder is copied.
        os.environ.setdefault("WANDB_DATA_DIR", str(out / "wandb"))
        for comparison, destination in planned:
            # Answers are a data set's text, which stays on this machine.
            contents = list(
                sections(
                    comparison, arguments.against, arguments.worst, texts=False, presentation=presentation
                )
            )
            print(f"{comparison.title}: {publish(comparison, contents, destination, out)}")
    except (InputError, OSError, wandb.Error) as error:
        print(f"{parser.prog}: {error}", file=sys.stderr)
        return exit_status(error)
    if not arguments.online:
        print("Nothing was uploaded: add --online for that.")
    return 0


def _destination(comparison: Comparison, arguments: argparse.Namespace) -> WandbSettings:
    chosen = {}
    for key in "project", "entity":
        used = {summary["config"]["wandb"][key] for row in comparison.rows for summary in row.job.summaries}
        if getattr(arguments, key) is not None:
            used = {getattr(arguments, key)}
        if len(used) > 1:
            raise InputError(f"the jobs of {comparison.title} differ in wandb.{key}: choose one with --{key}")
        [chosen[key]] = used
    return WandbSettings(mode="online" if arguments.online else "offline", group=None, tags=[], **chosen)
