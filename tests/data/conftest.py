import pytest


@pytest.fixture
def write(tmp_path):
    """Save text (as UTF-8, its line ends untouched) or bytes under a name, and return the path."""

    def save(name, content):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return save
