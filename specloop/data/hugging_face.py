"""Hugging Face data sets: `hf://owner/name@revision:config:split`, one file of such a set, or a saved folder."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from specloop.data import limits
from specloop.data.fields import Rows, without_null_fields
from specloop.data.files import file_rows
from specloop.errors import SpecloopError, require_choice

_SPLIT = r"(?:(?::(?P<config>[^:]+))?:(?P<split>\w[\w.]*))?"
_HUB = re.compile(
    rf"hf://(?:datasets/)?(?P<repo>\w[\w.-]*/[\w.-]+)(?:@(?P<revision>[^:/]+))?(?:/(?P<file>[^:]+)|{_SPLIT})"
)
_CLONE = re.compile(rf"hf://(?P<repo>[./][^:]*){_SPLIT}")


def hub_rows(name: str, prompt_fields: set[str]) -> Rows:
    if not (match := _HUB.fullmatch(name) or _CLONE.fullmatch(name)):
        raise SpecloopError(
            f"{name}: name a data set as hf://owner/name, hf://owner/name:split or hf://owner/name:config:split, "
            "or one of its files as hf://owner/name/file; @revision may follow the name"
        )
    parts = match.groupdict()
    if parts.get("file"):
        from huggingface_hub import hf_hub_download

        with _refusing(name):
            path = hf_hub_download(parts["repo"], parts["file"], repo_type="dataset", revision=parts["revision"])
        return file_rows(name, Path(path), prompt_fields)
    if match.re is _CLONE and not Path(parts["repo"]).is_dir():
        raise SpecloopError(f"{name}: no such folder")
    datasets = _import_datasets(name)
    with _refusing(name):
        builder = datasets.load_dataset_builder(parts["repo"], parts["config"], revision=parts.get("revision"))
        split = _choose_split(name, parts["split"], builder.config.data_files or builder.info.splits, ":")
        if declared := (builder.info.splits or {}).get(split):  # Before the download, where the card tells.
            limits.check_size(name, size=declared.num_bytes or 0, rows=declared.num_examples or 0)
        builder.download_and_prepare()
        return _dataset_rows(name, builder.as_dataset(split=split))


def saved_rows(name: str, folder: Path) -> Rows:
    if not any((folder / marker).is_file() for marker in ("state.json", "dataset_dict.json")):
        raise SpecloopError(f"{name}: this is a folder, and not one from save_to_disk; name one prompt file in it")
    datasets = _import_datasets(name)
    with _refusing(name):
        saved = datasets.load_from_disk(str(folder))
        return _dataset_rows(name, saved[_choose_split(name, None, saved, "/")] if isinstance(saved, dict) else saved)


def _choose_split(name: str, wanted: str | None, available: Iterable[Any], joiner: str) -> str:
    """The named or only split. There is no default among several: results from the wrong split look plausible."""
    splits = list(map(str, available))
    if wanted is not None:
        require_choice(f"{name}: the split", wanted, splits)
    elif len(splits) > 1:
        raise SpecloopError(f"{name}: it has the splits {', '.join(splits)}; name one, as in {name}{joiner}{splits[0]}")
    return wanted or splits[0]


def _dataset_rows(name: str, dataset: Any) -> Rows:
    limits.check_size(name, size=dataset.data.nbytes, rows=len(dataset))
    labels = {column: kind.names for column, kind in dataset.features.items() if hasattr(kind, "int2str")}
    with _refusing(name):
        # A saved format may hide columns, or make tensors of them.
        for number, row in enumerate(dataset.with_format(None).to_iterable_dataset(), 1):
            for column, names in labels.items():
                row[column] = None if row[column] in (None, -1) else names[row[column]]
            yield f"{name}:{number}", without_null_fields(row)


def _import_datasets(name: str) -> Any:
    try:
        import datasets
    except ImportError:
        raise SpecloopError(f"{name}: reading a data set needs datasets: pip install datasets") from None
    if int(datasets.__version__.partition(".")[0]) < 4:
        raise SpecloopError(f"{name}: datasets before 4.0 can run a data set's own code: pip install 'datasets>=4'")
    return datasets


@contextmanager
def _refusing(name: str) -> Iterator[None]:
    try:
        yield
    except SpecloopError:
        raise
    except Exception as error:  # The hub, fsspec, pyarrow and pandas share no narrower class.
        cause = f"{error}: {error.__cause__}" if error.__cause__ else error
        raise SpecloopError(f"{name}: cannot be loaded: {cause}") from error
