import pytest

from experiments.replay_speed import spread


@pytest.mark.parametrize("points", [12, 24])
def test_the_live_points_stand_for_the_grid(points):
    assert sorted(index % 4 for index in spread(points, 4)) == [0, 1, 2, 3]
    assert sum(index // 4 for index in spread(points, 4)) / 4 == (points // 4 - 1) / 2
    assert spread(points, points) == list(range(points))
