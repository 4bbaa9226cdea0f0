"""Where a GGUF file is: on disk, or on the hub as `owner/repo/file.gguf`."""

from pathlib import Path

from huggingface_hub import hf_hub_download, try_to_load_from_cache

from specloop.errors import SpecloopError

MAGIC = b"GGUF"


def is_gguf(name: str) -> bool:
    """By its suffix or, for a file without one such as Ollama's blobs, by its first bytes."""
    path = Path(name)
    try:
        if path.suffix.lower() == ".gguf":
            return not path.is_dir()
        if not path.is_file():
            return False
        with path.open("rb") as stream:
            return stream.read(len(MAGIC)) == MAGIC
    except OSError:
        return False


def locate(name: str, revision: str | None) -> Path:
    """The file on disk, downloaded first if it is on the hub."""
    if Path(name).exists():
        return Path(name)
    if (address := _hub_address(name)) is None:
        raise SpecloopError(f"no file is named {name!r}; a GGUF file on the hub is named owner/repo/file.gguf")
    try:
        return Path(hf_hub_download(*address, revision=revision))
    except (OSError, ValueError) as error:
        cause = " ".join(str(error).split())
        raise SpecloopError(f"no file on disk or reachable on the hub is named {name!r}: {cause}") from error


def hub_commit(name: str, revision: str | None) -> str | None:
    """The commit of a file that has been downloaded. The cache keeps it under a folder of that name."""
    if (address := _hub_address(name)) is None:
        return None
    repo, file = address
    path = try_to_load_from_cache(repo, file, revision=revision)
    return Path(path).parents[file.count("/")].name if isinstance(path, str) else revision


def _hub_address(name: str) -> tuple[str, str] | None:
    """The repository, and the file within it."""
    parts = name.split("/")
    if len(parts) < 3 or {"", ".", ".."} & set(parts):
        return None
    return "/".join(parts[:2]), "/".join(parts[2:])
