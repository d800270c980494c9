"""Where the tests find their files."""

from pathlib import Path

ROOT = Path(__file__).parents[3]
FILECHECK = ROOT / "tests/filecheck"
STORED = ROOT / "tests/unit/stored"
SOURCE_FOLDERS = [ROOT / name for name in ("hlo_dialect", "interpreters", "passes", "tools")]
