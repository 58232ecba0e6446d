"""The command that follows an audit, with the user's own arguments, conditions and limits, ready to paste."""

import os
import shlex
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass

from tintproof.conditions import Conditions
from tintproof.errors import typed
from tintproof.options import as_arguments
from tintproof.report.schema import AttackResult, Figures
from tintproof.stats.figures import DECISIVE
from tintproof.stats.limits import UNSCOPED

Keywords = Mapping[str, str | list[str]]


def shell_line(*arguments: object) -> str:
    words = ["tintproof", *map(str, arguments)]
    return subprocess.list2cmdline(words) if os.name == "nt" else shlex.join(words)


def limit_keywords(line: Mapping[str, float], labeled: bool) -> Keywords:
    limits = [f"{scope}={share * 100:g}%".removeprefix("=") for scope, share in line.items()]
    return {"max_drop" if labeled else "max_flip_rate": limits[0] if len(limits) == 1 else limits}


@dataclass(frozen=True)
class NextCommands:
    """A model or data that only a Python program holds has no command line, and gets a Python call."""

    report: Figures

    def harden(self) -> str:
        run = self.report.provenance.invocation.run
        source = {"from_run": run} if run else {}
        return self._on_the_inputs("harden", [], {**source, **self._conditions, "out": f"{run or 'model'}-hardened"})

    def calibrate(self) -> str:
        invocation = self.report.provenance.invocation
        out = f"{invocation.run or 'field'}.cube"
        if invocation.data and invocation.field:
            return shell_line("calibrate", invocation.data[0], invocation.field, *invocation.data[1:], "--out", out)
        return _call("calibrate", "data, field", {"out": out})

    def transform(self) -> str:
        run = self.report.provenance.invocation.run
        return f"tintproof.RandomLight.from_run({repr(run) if run else 'report'})"

    def gate(self) -> str:
        keywords = {**self._conditions, **self._limits}
        if run := self.report.provenance.invocation.run:
            return shell_line("gate", run, *as_arguments(keywords))
        return _call("gate", "report", keywords)

    def audit_the_camera(self) -> str:
        return self._audit({"suite": "camera"}, "camera")

    def audit_under(self, conditions: Conditions) -> str:
        return self._audit({"conditions": str(conditions), **self._limits}, "narrower")

    def audit_more(self, images: int) -> str:
        """The same attacks, without `--limit`, and with all of the images for those that were named."""
        named = [result for result in self.report.within("camera").values() if result.named]
        attacks = {"attacks": [_with_images(result, images) for result in named]} if named else {}
        return self._audit({**self._conditions, **attacks, **self._limits}, "more")

    @property
    def _conditions(self) -> Keywords:
        conditions = self.report.provenance.settings.conditions
        return {"conditions": str(conditions)} if conditions else {}

    @property
    def _limits(self) -> Keywords:
        """The verdict's own. Without a scope, a gate's limit would also cover any other attack that was named."""
        report = self.report
        line = dict(report.line.line(report.labeled))
        if any(result.named and result.scope not in DECISIVE for result in report.attacks.values()):
            line = dict.fromkeys((result.scope for result in report.decisive.values()), line.pop(UNSCOPED)) | line
        return limit_keywords(line, report.labeled)

    def _audit(self, keywords: Keywords, suffix: str) -> str:
        invocation = self.report.provenance.invocation
        out = {"out": f"{invocation.run or 'run'}-{suffix}"} if invocation.inputs else {}
        return self._on_the_inputs("audit", invocation.selection, {**keywords, **out})

    def _on_the_inputs(self, command: str, selection: list[str], keywords: Keywords) -> str:
        if inputs := self.report.provenance.invocation.inputs:
            return shell_line(command, *inputs, *selection, *as_arguments(keywords))
        return _call(command, "model, data", keywords)


def _call(function: str, subjects: str, keywords: Keywords) -> str:
    return f"tintproof.{function}({subjects}{''.join(f', {name}={value!r}' for name, value in keywords.items())})"


def _with_images(result: AttackResult, images: int) -> str:
    settings = result.settings | {"images": images} if "images" in result.settings else result.settings
    pairs = ",".join(f"{name}={typed(value)}" for name, value in settings.items())
    return f"{result.name}:{pairs}" if pairs else result.name
