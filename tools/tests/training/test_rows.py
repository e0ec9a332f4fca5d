"""Data sets as users bring them."""

import json

import numpy as np
import pytest
from engine import GOLDEN
from PIL import ExifTags, Image

from specflow_tools.training import InputError
from specflow_tools.training.data import FileData
from specflow_tools.training.model_folder import ModelFolder
from specflow_tools.training.preprocessor import Preprocessor

LAKE, MAZE = str(GOLDEN / "lake4.png"), str(GOLDEN / "maze5.png")
PAIR = {"before": LAKE, "after": LAKE, "guide": "Dessine l'été\u2028."}
NANO = ModelFolder("nano")
PREPROCESSOR = Preprocessor(NANO, NANO.manifest, "controller")


def read(folder, content, part="flow", batch_size=2):
    (folder / "hops.jsonl").write_bytes(content)
    return FileData(folder, part, PREPROCESSOR, batch_size, seed=0)


def lines(*rows, end="\n"):
    return "".join(json.dumps(row, ensure_ascii=False) + end for row in rows)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r", " \n\n"])
def test_encodings_and_line_ends_give_the_same_rows(encoding, end, tmp_path):
    data = read(tmp_path, lines(PAIR, PAIR | {"my_id": 7}, end=end).encode(encoding))
    assert [row.guide for row in data.batch(0, 0, 1)] == [PAIR["guide"]] * 2


def test_an_epoch_has_every_row_once_and_a_batch_one_size(tmp_path):
    rows = [{"before": name, "after": name, "guide": str(index)} for index, name in enumerate([LAKE] * 5 + [MAZE] * 2)]
    data = read(tmp_path, lines(*rows).encode())
    epochs = [[data.batch(step, process, 2) for step in steps for process in (0, 1)] for steps in ((0, 1), (2, 3))]
    orders = [[row.guide for batch in batches for row in batch] for batches in epochs]
    assert sorted(orders[0]) == sorted(orders[1]) == list("0123456") and orders[0] != orders[1]
    assert all(len({row.before for row in batch}) == 1 for batch in epochs[0])


def test_pictures_are_read_as_the_engine_reads_them(tmp_path):
    (tmp_path / "in").mkdir()
    sideways = Image.Exif()
    sideways[ExifTags.Base.Orientation] = 6
    Image.new("RGBA", (8, 16), (9, 9, 9, 0)).save(tmp_path / "in/clear.png", exif=sideways)
    Image.fromarray(np.full((8, 16), 100 * 257, np.uint16)).save(tmp_path / "deep.png")
    [row] = read(tmp_path, lines({"before": "in\\clear.png", "after": "deep.png", "guide": ""}).encode()).batch(0, 0, 1)
    before, after = (PREPROCESSOR.workspace(row, role) for role in ("before", "after"))
    assert before.getcolors() == [(128, (255,) * 3)] and before.size == row.size("before") == (16, 8)
    assert after.getcolors() == [(128, (100,) * 3)]


@pytest.mark.parametrize(
    ("second", "cause"),
    [
        ("# A comment", "one JSON object"),
        ("[1]", "JSON object"),
        ("[" * 100_000, "recursion"),
        (lines({"Before": LAKE}), "before: Field required"),
        (lines({"before": LAKE, "after": LAKE, "prompt": "Draw."}), "both `guide` and `after`"),
        (lines({"before": LAKE, "after": LAKE, "task": "lake"}), "both `guide` and `after`"),
        (lines(PAIR | {"after": MAZE}), "(40, 40)"),
        (lines(PAIR | {"after": "missing.png"}), "missing.png"),
        (lines(PAIR | {"after": "hops.jsonl"}), "cannot read `after`"),
        (lines(PAIR | {"before": "data:image/png;base64,AAA"}), "cannot read `before`"),
        (lines(PAIR | {"trace": "one thought"}), "trace"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_row_is_named_before_training(second, cause, tmp_path):
    with pytest.raises(InputError, match="line 2") as refusal:
        read(tmp_path, (lines(PAIR) + second).encode())
    assert cause in str(refusal.value)


def test_a_file_without_the_parts_rows_is_refused(tmp_path):
    with pytest.raises(InputError, match="no row with a `thought`"):
        read(tmp_path, lines(PAIR).encode(), "controller")
    with pytest.raises(InputError, match="neither UTF-8 nor UTF-16"):
        read(tmp_path, lines(PAIR).encode("cp1252", "ignore"))
