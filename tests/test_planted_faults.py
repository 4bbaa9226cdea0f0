from pathlib import Path

from experiments.planted_faults import FAULTS

ROOT = Path(__file__).parents[1]


def test_each_fault_still_has_one_place_in_the_source():
    def places(file, text):
        return (ROOT / file).read_text().count(text) if (ROOT / file).exists() else 0

    assert [(file, fault) for file, _, fault, sound, _ in FAULTS if places(file, sound) != 1] == []
