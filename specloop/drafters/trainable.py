"""The interface of every drafter that learns."""

from abc import abstractmethod
from pathlib import Path

from safetensors.torch import load_model, save_model
from torch import Tensor, nn

from specloop.core.batch import Statistics, TrainingBatch
from specloop.drafters.base import Drafter
from specloop.errors import SpecloopError
from specloop.storage import check_format, replacing, save_sealed

_FORMAT = "1"


class TrainableDrafter(Drafter, nn.Module):
    """A drafter and a module. Create its layers in `attach`, once, where the target is known, and give its `loss`.

    needs_training  whether the command line trains it before decoding.
    """

    needs_training: bool = True

    def prepare(self, statistics: Statistics) -> None:
        """Training begins: fit to the data whatever is not learned."""

    @abstractmethod
    def loss(self, batch: TrainingBatch) -> Tensor:
        """Summed over the batch's rows. The trainer divides by the number of answer tokens."""

    def save(self, folder: str | Path) -> None:
        with replacing(Path(folder) / "model.safetensors") as scratch:
            save_sealed(save_model, self, scratch, {"specloop_format": _FORMAT})

    def load(self, folder: str | Path) -> None:
        """Take the weights that `save` wrote. The drafter must be attached."""
        path = Path(folder) / "model.safetensors"
        check_format(path, _FORMAT)
        try:
            load_model(self, path)
        except RuntimeError as error:
            raise SpecloopError(f"{path} does not fit drafter {self.name}: {' '.join(str(error).split())}") from error
        self.needs_training = False
        self.eval()

    def _check_export(self, folder: Path) -> None:
        """Refuse before training what `save` would refuse after it."""
