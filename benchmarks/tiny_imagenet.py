"""Our own Tiny ImageNet recipe under CCP, beside the same recipe without the defense.

    python benchmarks/tiny_imagenet.py TINY_IMAGENET

Models and runs are kept under --work, so the command resumes.
"""

import argparse
from pathlib import Path

import tintproof
from tintproof.cli.console import TerminalProgress
from tintproof.paper.study import RECIPES
from tintproof.report.store import load_report, open_rows
from tintproof.report.wording import points, span
from tintproof.stats.intervals import Estimate, difference, rate
from tintproof.stats.rows import Outcomes
from tintproof.training.train import Defense

BACKBONE, RECIPE = "convnext_tiny.fb_in22k_ft_in1k", RECIPES / "tiny-imagenet-convnext.toml"
ATTACK = "ccp-variable:scale=1,bias=30"


def outcomes(data: Path, work: Path, defense: Defense, progress: tintproof.Progress) -> Outcomes:
    model, run = work / "models" / defense, work / "runs" / defense
    if not (model / "tintproof.json").exists():
        tintproof.train(BACKBONE, data, model, defense=defense, recipe=RECIPE, progress=progress)
    if not (run / "report.json").exists():
        tintproof.audit(model, data, run, attacks=ATTACK, resume=True, progress=progress)
    return open_rows(run, load_report(run)).outcomes(ATTACK)


def cell(estimate: Estimate, signed: bool = False) -> str:
    return f"{points(estimate.value, signed)} ({span(estimate.interval, signed)})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--work", type=Path, default=Path("runs/tiny-imagenet-convnext"))
    args = parser.parse_args()

    with TerminalProgress() as progress:
        defended, control = (outcomes(args.data, args.work, defense, progress) for defense in ("ccp", "none"))
    print("| Model | Clean | CCP | CCP, less the control's clean |", "|---" * 4 + "|", sep="\n")
    for name, each in (("Control", control), ("Defended", defended)):
        clean, attacked = (cell(rate(hits, each.design)) for hits in (each.right_when_clean, each.right))
        gap = difference(each.right, control.right_when_clean, each.design)
        print(f"| {name} | {clean} | {attacked} | {cell(gap, signed=True)} |")


if __name__ == "__main__":
    main()
