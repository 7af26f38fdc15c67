"""What to do with the findings of `check=True`: stop at the first or collect all, and which to ignore."""

from __future__ import annotations

import json
import logging
import re
import warnings
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import fields
from fnmatch import fnmatchcase
from typing import Any

from wholeprog.errors import DeviceFault, PlanError, PlanWarning

SEVERITIES = {
    "shared-race": "error",
    "global-race": "error",
    "launch-race": "error",
    "false-promise": "error",
    "uninitialised-read": "error",
    "missing-fence": "warning",
    "absent-lane": "warning",
    "divergent-barrier": "warning",
    "unwritten-temporary": "warning",
    "weakened-check": "note",
}
_CONDITIONS = ("kind", "kernel", "source")
# A kernel's name may have commas of its own.
_NEXT_CONDITION = re.compile(r",\s*(?=\w+=)")

_log = logging.getLogger("wholeprog.check")


class Checks:
    """Options for the software device's checks, and what they have found. Pass it as `check=`.

    Args:
        keep_going: collect errors in `findings` and finish the run, instead of raising the first as a
            `DeviceFault`. Faults that are always on, such as an access out of bounds, still stop a run.
        suppress: rules for findings to ignore. A rule is one or more of `kind=`, `kernel=` and `source=`,
            joined by commas, all of which must match: `"kind=shared-race,source=scan.cu:40"`. Values may
            have `*` and `?`. A source is a file, with or without a line.

    Attributes:
        findings: each distinct finding so far, as a `DeviceFault`, in the order of discovery.
        suppressed: how many more the rules have matched.
    """

    def __init__(self, *, keep_going: bool = False, suppress: str | Iterable[str] = ()) -> None:
        self.keep_going = bool(keep_going)
        self.suppress = (
            tuple(suppress)
            if isinstance(suppress, Iterable) and not isinstance(suppress, str)
            else (suppress,)
        )
        self.findings: list[DeviceFault] = []
        self.suppressed = 0
        self._rules = [_parsed(rule) for rule in self.suppress]
        self._seen: set[Hashable] = set()
        self._unannounced: list[DeviceFault] = []

    def __repr__(self) -> str:
        return f"Checks(keep_going={self.keep_going}, suppress={list(self.suppress)})"

    @property
    def errors(self) -> list[DeviceFault]:
        """The findings that would stop a run without `keep_going`."""
        return [finding for finding in self.findings if finding.severity == "error"]

    def text(self) -> str:
        """Every finding, and then a line that counts them."""
        counts = Counter(finding.severity for finding in self.findings)
        parts = [f"{counts[name]} {name}{'s' * (counts[name] != 1)}" for name in ("error", "warning", "note")]
        summary = ", ".join(parts) + (f"; {self.suppressed} suppressed" if self.suppressed else "")
        return "\n\n".join([*(f"{finding.severity}: {finding}" for finding in self.findings), summary])

    def json(self) -> str:
        """An object with `findings`, each with the attributes of its `DeviceFault`, and `suppressed`."""
        return json.dumps(
            {"findings": list(map(_plain, self.findings)), "suppressed": self.suppressed}, indent=2
        )

    def _consider(self, finding: DeviceFault) -> bool:
        """Take a finding from the device. Gives whether the run goes on."""
        ignored = any(_matches(rule, finding) for rule in self._rules)
        if (identity := _identity(finding)) not in self._seen:
            self._seen.add(identity)
            self.suppressed += ignored
            if not ignored:
                self.findings.append(finding)
                self._unannounced.append(finding)
        return ignored or self.keep_going or finding.severity != "error"

    def _announce(self) -> None:
        """Between waits, where a warning that a filter turns into an exception does the device no harm."""
        while self._unannounced:
            finding = self._unannounced.pop(0)
            if self.keep_going or finding.severity == "error":
                continue
            rule = f"kind={finding.kind}" + (f",kernel={finding.kernel}" if finding.kernel else "")
            message = f"{finding}\n  If that is meant, pass check=wp.Checks(suppress=[{rule!r}])"
            if finding.severity == "note":
                _log.warning("%s", message)
            else:
                warnings.warn(message, PlanWarning, stacklevel=2)


def _parsed(rule: object) -> dict[str, str]:
    if not isinstance(rule, str):
        raise PlanError(f"a rule for suppress is text such as 'kind=shared-race,kernel=scan', not {rule!r}")
    conditions = {}
    for condition in _NEXT_CONDITION.split(rule if "=" in rule else f"kind={rule}"):
        name, _, pattern = map(str.strip, condition.partition("="))
        if name not in _CONDITIONS or name in conditions or not pattern:
            raise PlanError(
                f"the rule {rule!r} has {condition!r}; a rule gives a value to one or more of "
                f"{', '.join(_CONDITIONS)}, each once"
            )
        conditions[name] = pattern
    if not any(fnmatchcase(kind, conditions.get("kind", "*")) for kind in SEVERITIES):
        raise PlanError(
            f"the rule {rule!r} names no kind of finding that can be suppressed; "
            f"they are {', '.join(SEVERITIES)}"
        )
    return conditions


def _matches(rule: Mapping[str, str], finding: DeviceFault) -> bool:
    """A kernel or a source may be that of either access of a race, and a source that of any inlined call."""
    parties = [party for party in (finding, finding.other) if party]
    lines = [line for party in parties for line in (party.source, *party.inlined_at) if line]
    names = {
        "kind": [finding.kind],
        "kernel": [party.kernel for party in parties if party.kernel],
        "source": [
            tail for line in lines for name in (line, line.rpartition(":")[0]) for tail in _tails(name)
        ],
    }
    return all(
        any(name == pattern or fnmatchcase(name, pattern) for name in names[condition])
        for condition, pattern in rule.items()
    )


def _tails(path: str) -> list[str]:
    """The path, and what is left of it after each slash."""
    parts = path.split("/")
    return ["/".join(parts[first:]) for first in range(len(parts))]


def _identity(finding: DeviceFault) -> Hashable:
    """Findings of one kind between the same lines are one. Without line information, PCs stand in."""
    if finding.severity == "note":
        return finding.kernel, finding.message.partition("\n")[0]
    parties = (party for party in (finding, finding.other) if party)
    return finding.kind, frozenset((each.kernel, each.source or each.pc, each.inlined_at) for each in parties)


def _plain(finding: DeviceFault) -> dict[str, Any]:
    plain = {field.name: getattr(finding, field.name) for field in fields(finding)}
    return plain | {"other": finding.other and _plain(finding.other)}
