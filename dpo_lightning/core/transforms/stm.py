"""STM, the one transform that needs weights from files."""

import copy
import hashlib
from dataclasses import dataclass
from functools import lru_cache
from io import BytesIO
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from dpo_lightning.core.component import BindContext, Range
from dpo_lightning.core.copies import CopyBatch
from dpo_lightning.core.pool import ImagePool
from dpo_lightning.core.transforms.base import BatchTransform, straight_through
from dpo_lightning.core.transforms.style_network import EMBEDDING_SIZE, StyleNetwork
from dpo_lightning.downloads import download_file, get_cached_directory
from dpo_lightning.exceptions import InputError, format_error
from dpo_lightning.tensor_files import read_checkpoint

URL = (
    "https://raw.githubusercontent.com/philipjackson/style-augmentation/"
    "0273e2e66a894d553c7466773802e09eae41f698/styleaug/checkpoints"
)
NETWORK, STYLES = "checkpoint_transformer.pth", "checkpoint_embeddings.pth"
NETWORK_GIT_HASH = "6cbd6a379ac2a2f2c39bb1c95f282ee6a81f9eef"
STYLES_SHA256 = "796c625a43c2e29b77c2fd350ff29b4936950ab1e0b7d3515d7bdb824e3ec890"


class StyleModel(NamedTuple):
    """The style network, with the mean of painting styles and the Cholesky factor of their covariance."""

    network: StyleNetwork
    mean: Tensor
    factor: Tensor
    checksum: str


def _matches_pinned_hash(name: str, content: bytes) -> bool:
    """Whether `content` is the published file `name`, which is `NETWORK` or `STYLES`."""
    if name == NETWORK:
        return hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest() == NETWORK_GIT_HASH
    return hashlib.sha256(content).hexdigest() == STYLES_SHA256


def _download_checkpoints(directory: Path) -> None:
    for name in (STYLES, NETWORK):
        download_file(f"{URL}/{name}", directory / name)
        if not _matches_pinned_hash(name, (directory / name).read_bytes()):
            raise InputError(f"{name} has the wrong checksum.")


def _read_checkpoint(path: Path) -> Any:
    """Load one of STM's two files. Only content with the pinned hash is loaded without `weights_only`."""
    content = path.read_bytes()
    if _matches_pinned_hash(path.name, content):
        # The published files predate torch 1.6. Load the hashed bytes, because the file could change after the check.
        return torch.load(BytesIO(content), map_location="cpu", weights_only=False)
    return read_checkpoint(path)


@lru_cache(maxsize=2)
@torch.inference_mode(False)
def _load_style_model(weights: str | None) -> StyleModel:
    hint = (
        f"put {NETWORK} and {STYLES} from {URL} in a directory, and pass it as --model.transform.weights. "
        "STM cannot run without them."
    )
    directory = (
        get_cached_directory("stm", _download_checkpoints, hint) if weights is None else Path(weights).expanduser()
    )
    for name in (NETWORK, STYLES):
        if not (directory / name).is_file():
            raise InputError(f"{directory / name} does not exist. To use STM, {hint}")
    tensors, styles = _read_checkpoint(directory / NETWORK), _read_checkpoint(directory / STYLES)
    problem = f"The files in {directory} are not STM's checkpoints."
    if not (isinstance(tensors, dict) and isinstance(styles, dict)):
        raise InputError(f"{problem} Each must hold a dictionary.")
    with torch.device("meta"):
        network = StyleNetwork()
    try:
        # The authors load non-strictly, so their file may hold more than the network needs.
        state = tensors["state_dict_ghiasi"]
        network.load_state_dict({key: state[key] for key in network.state_dict()}, assign=True)
        mean = styles["pbn_embedding_mean"].reshape(EMBEDDING_SIZE)
        factor = torch.linalg.cholesky(
            styles["pbn_embedding_covariance"].reshape(EMBEDDING_SIZE, EMBEDDING_SIZE).double()
        )
    except (LookupError, TypeError, AttributeError, RuntimeError) as error:
        raise InputError(f"{problem} A tensor is missing or invalid: {format_error(error)}") from error
    checksum = hashlib.sha256((directory / NETWORK).read_bytes() + (directory / STYLES).read_bytes()).hexdigest()[:16]
    return StyleModel(network.eval().requires_grad_(False), mean.float(), factor.float(), checksum)


@lru_cache(maxsize=2)
@torch.inference_mode(False)
def _copy_to_device(network: StyleNetwork, device: torch.device) -> StyleNetwork:
    return copy.deepcopy(network).to(device)


@dataclass(frozen=True)
class STM(BatchTransform):
    """Average the image with a copy in a random painting style, and add noise (Style Transfer Method).

    Source: Ge et al. 2023, arXiv:2308.10601. As in the authors' code, the gradient is taken at the transformed image.
    The style network (Ghiasi et al. 2017) needs `checkpoint_transformer.pth` and `checkpoint_embeddings.pth` from
    `philipjackson/style-augmentation`. Without them, STM raises an error.

    Args:
        beta: β. The noise is uniform on ±βε.
        weights: A directory with the style network's two checkpoints. Unset means one verified download.
    """

    beta: float = 2.0
    weights: str | None = None
    ranges = {"beta": Range(1.2, 4.0, 0.4)}

    style_model: ClassVar[StyleModel]

    @property
    def checksum(self) -> str:
        """A hash of the weights, so that a run does not resume with other ones."""
        return _load_style_model(self.weights).checksum

    def prepare(self, pool: ImagePool) -> None:
        _load_style_model(self.weights)

    def get_bindings(self, context: BindContext) -> dict[str, Any]:
        (network, mean, factor, checksum), device = _load_style_model(self.weights), context.device
        style_model = StyleModel(_copy_to_device(network, device), mean.to(device), factor.to(device), checksum)
        return super().get_bindings(context) | {"style_model": style_model}

    def draw_batch(self, copies: CopyBatch) -> tuple[Tensor, Tensor]:
        styles = self.style_model.mean + copies.rng.normal(EMBEDDING_SIZE) @ self.style_model.factor.T
        return styles, self.beta * copies.epsilon * copies.rng.uniform_noise(3, *copies.size)

    def apply_batch(self, images: Tensor, draws: tuple[Tensor, Tensor]) -> Tensor:
        styles, noise = draws
        styled = self.style_model.network(images.detach().float(), styles)
        return straight_through(images, (images.detach() + styled) / 2 + noise)
