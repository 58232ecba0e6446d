"""The command that follows an audit, with the user's own arguments, ready to paste."""

import os
import shlex
import subprocess
from dataclasses import dataclass

from tintproof.errors import typed
from tintproof.report.record import AttackResult, Invocation


def shell_line(*arguments: object) -> str:
    words = ["tintproof", *map(str, arguments)]
    return subprocess.list2cmdline(words) if os.name == "nt" else shlex.join(words)


@dataclass(frozen=True)
class NextCommands:
    """A model or data that only a Python program holds has no command line, and gets a Python call."""

    invocation: Invocation

    def harden(self) -> str:
        run, out = self.invocation.run, f"{self.invocation.run or 'model'}-hardened"
        if not (inputs := self.invocation.inputs):
            return f"tintproof.harden(model, data, out={out!r}{f', from_run={run!r}' if run else ''})"
        return shell_line("harden", *inputs, *(["--from", run] if run else []), "--out", out)

    def gate(self, labeled: bool, limit: float, scope: str = "camera") -> str:
        option, share = "max_drop" if labeled else "max_flip_rate", f"{scope}={limit * 100:g}%"
        if not self.invocation.run:
            return f"tintproof.gate(report, {option}={share!r})"
        return shell_line("gate", self.invocation.run, f"--{option.replace('_', '-')}", share)

    def audit_the_camera(self) -> str:
        if not (inputs := self.invocation.inputs):
            return "tintproof.audit(model, data, suite='camera')"
        return shell_line("audit", *inputs, *self.invocation.selection, "--suite", "camera", "--out", self._another_run)

    def audit_more(self, results: list[AttackResult], images: int) -> str:
        attacks = [_with_images(result, images) for result in results]
        if not (inputs := self.invocation.inputs):
            return f"tintproof.audit(model, data, attacks={attacks})"
        named = [word for attack in attacks for word in ("--attack", attack)]
        return shell_line("audit", *inputs, *self.invocation.selection, *named, "--out", self._another_run)

    @property
    def _another_run(self) -> str:
        return f"{self.invocation.run or 'run'}-more"


def _with_images(result: AttackResult, images: int) -> str:
    settings = result.settings | {"images": images} if "images" in result.settings else result.settings
    pairs = ",".join(f"{name}={typed(value)}" for name, value in settings.items())
    return f"{result.name}:{pairs}" if pairs else result.name
