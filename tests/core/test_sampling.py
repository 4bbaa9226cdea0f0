import pytest

from specloop import Sampling, SpecloopError
from specloop.core.sampling import Streams


def test_streams_are_pinned():
    """Seeded results in papers depend on these values."""
    streams = Streams()
    found = [streams.next(0, [1, 2, 3]), streams.next(7, [1, 2, 3]), streams.next(0, [1, 2, 3])]
    assert found == [-8887304555841357161, -2974543777832120001, 4372586457845435069]


@pytest.mark.parametrize(
    "options",
    [
        dict(temperature=-1),
        dict(temperature=float("nan")),
        dict(temperature=float("inf")),
        dict(temperature="hot"),
        dict(top_k=-1),
        dict(top_k=1.5),
        dict(top_p=0),
        dict(top_p=1.1),
        dict(min_p=2),
        dict(seed=None),
        dict(stop=[""]),
        dict(stop=3),
    ],
)
def test_bad_settings_are_named(options):
    with pytest.raises(SpecloopError, match=f"sampling.{next(iter(options))} must be"):
        Sampling(**options)
