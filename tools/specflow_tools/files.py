"""JSON files, and where the repository keeps things."""

import json
from pathlib import Path
from typing import Any

Json = dict[str, Any]

REPOSITORY = Path(__file__).resolve().parents[2]
FIXTURES = REPOSITORY / "tests" / "fixtures"
# The wheel has them beside this package.
MODELS = (
    packaged
    if (packaged := Path(__file__).resolve().parents[1] / "specflow_models").is_dir()
    else REPOSITORY / "models"
)
NANO = MODELS / "nano"


def read_json(path: Path) -> Json:
    return json.loads(path.read_text(encoding="utf-8"))


def write_json(path: Path, fields: Json) -> None:
    """Writes a field a line, which keeps lists of token ids from filling the page."""
    lines = (f"  {json.dumps(name)}: {json.dumps(value, ensure_ascii=False)}" for name, value in fields.items())
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")
