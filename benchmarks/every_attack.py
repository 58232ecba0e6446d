"""The original and the hardened ResNet-56 under every attack, end to end.

    python benchmarks/every_attack.py DATA suite [CASE ...]       # The full suite.
    python benchmarks/every_attack.py DATA real-world [CASE ...]  # Each strength, paired, on 8,000 images.

The cases and their models are those of hardening.py.
"""

import argparse
from pathlib import Path

from hardening import CASES, Bench
from subjects import SCORED_ROWS, cifar_rows

import tintproof
from tintproof.attacks import ATTACKS, SUITES, Sweep
from tintproof.cli.console import TerminalProgress
from tintproof.report.figures import points, span

# At its published settings it would take longer than all other attacks together. searches.py runs it for longer.
SHORT_ONE_PIXEL = "one-pixel:population=100,generations=4"
FULL = [SHORT_ONE_PIXEL if name == "one-pixel" else name for name in SUITES["full"]]
REAL_WORLD = [f"{name}:images={len(SCORED_ROWS)}" for name, attack in ATTACKS.items() if issubclass(attack, Sweep)]


def audited(bench: Bench, part: str, case: str, rows: range, attacks: list[str]) -> Path:
    if not ((run := bench.work / part / case) / "report.json").exists():
        images = cifar_rows(bench.data, rows)
        tintproof.audit(CASES[case][1](bench), images, run, attacks=attacks, resume=True, progress=bench.progress)
    return run


def suite(bench: Bench, cases: list[str]) -> None:
    """On the first 700 rows, so that universal-mix has 200 to learn on beside the 500 that searches sample."""
    runs = [audited(bench, "suite", case, range(700), [_on_500(name) for name in FULL]) for case in cases]
    reports = list(map(tintproof.load_report, runs))
    rows = {"clean": [report.clean for report in reports], **_by_attack(reports)}
    runs = [audited(bench, "worst", case, range(500), ["ccp-worst"]) for case in cases]
    rows["ccp-worst, first 500 rows"] = [tintproof.load_report(run).attacks["ccp-worst"] for run in runs]
    print("| Attack | Images |", " | ".join(cases), "|\n" + "|---" * (2 + len(cases)) + "|")
    for name, results in rows.items():
        cells = (f"{points(result.accuracy)} ({span(result.ci95)})" for result in results)
        print(f"| {name} | {results[0].images} |", " | ".join(cells), "|")


def _on_500(name: str) -> str:
    return f"{name}:images=500" if name in ATTACKS and issubclass(ATTACKS[name], Sweep) else name


def _by_attack(reports: list[tintproof.Report]) -> dict[str, list]:
    return {result.name: [report.attacks[key] for report in reports] for key, result in reports[0].attacks.items()}


def real_world(bench: Bench, cases: list[str]) -> None:
    original = audited(bench, "real-world", "original", SCORED_ROWS, REAL_WORLD)
    for case in (case for case in cases if case != "original"):
        comparison = tintproof.compare(original, audited(bench, "real-world", case, SCORED_ROWS, REAL_WORLD))
        print(
            f"\n| Shift | Strength at which `{case}` gains least | Original | Hardened | Change |\n" + "|---" * 5 + "|"
        )
        for key, levels in comparison.levels.items():
            label, least = min(levels.items(), key=lambda item: item[1].ci95[0])
            change = f"{points(least.change, signed=True)} ({span(least.ci95, signed=True)})"
            print(f"| {key.partition(':')[0]} | {label} | {points(least.before)} | {points(least.after)} | {change} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("part", choices=["suite", "real-world"])
    parser.add_argument("cases", nargs="*", default=["original", "shield", "finetune", "both"])
    parser.add_argument("--work", type=Path, default=Path("runs/hardening"))
    args = parser.parse_args()
    with TerminalProgress() as progress:
        {"suite": suite, "real-world": real_world}[args.part](Bench(args.data, args.work, False, progress), args.cases)
