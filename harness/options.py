"""The command-line options."""

import shutil
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")


@dataclass(frozen=True)
class Options:
    binary: Path
    baseline: Path | None
    directory: Path
    only: str
    rounds: int
    messages: int
    rate: int
    minutes: float
    quick: bool
    seed_faults: bool

    @property
    def binary_copy(self) -> Path:
        """The copy that is run, so that no other process shares its pages and no build replaces it."""
        return self.directory / "waspy-proxy"

    @property
    def baseline_copy(self) -> Path:
        return self.directory / "waspy-proxy-baseline"

    def prepare_directory(self) -> None:
        self.directory.mkdir(parents=True, exist_ok=True)
        # nginx's worker and PostgreSQL do not run as root.
        self.directory.chmod(0o755)
        shutil.copy(self.binary, self.binary_copy)
        if self.baseline:
            shutil.copy(self.baseline, self.baseline_copy)

    def select_parts(self, parts: Mapping[str, T]) -> dict[str, T]:
        """Returns the `parts` whose name matches `--only`."""
        selected = {name: part for name, part in parts.items() if self.only.lower() in name.lower()}
        if not selected:
            sys.exit(f"--only {self.only!r} matches none of: {'; '.join(parts)}")
        return selected
