import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from torchvision import transforms

from dpo_lightning.core.pixels import parse_epsilon_levels
from dpo_lightning.data.class_map import ClassMap
from dpo_lightning.data.dataset import load_image_files
from dpo_lightning.data.external_images import match_external_images
from dpo_lightning.data.sources import SAMPLE_DIRECTORY, list_source
from dpo_lightning.exceptions import InputError
from dpo_lightning.images.image_io import read_image, to_pil_image, to_tensor, write_png

SIZE = 96
FILENAMES = ("chelsea.png", "coffee.png", "rocket.jpg")


def read_original(name):
    return read_image(SAMPLE_DIRECTORY / name).resize((224, 168))


@pytest.fixture(scope="module")
def clean_images(tmp_path_factory):
    """Non-square photos."""
    directory = tmp_path_factory.mktemp("clean")
    for name in FILENAMES:
        read_original(name).save(directory / name)
    return load_image_files(list_source(str(directory), ClassMap()).entries, SIZE)


def create_noise(side=SIZE):
    noise = torch.randn(1, 3, side, side, generator=torch.Generator().manual_seed(0))
    return F.interpolate(noise, size=SIZE, mode="bicubic")[0]


def write_images(directory, clean_images, images, perturbation=0):
    for image_id, pixels in zip(clean_images.ids, images, strict=True):
        write_png(directory / f"{image_id}.png", (pixels.float() + perturbation).round().clamp(0, 255).byte())
    return directory


PERTURBATIONS = {
    "none": 0,
    "Linf 1": create_noise().sign(),
    "Linf 32": 32 * create_noise().sign(),
    "smooth Linf 32": 32 * create_noise(12).sign(),
    "small L2": 2 * create_noise(),
}
LARGE_PERTURBATIONS = {
    "large L2": 32 * create_noise(),
    "smooth L2": 20 * create_noise(24),
    "sparse": 255 * (create_noise() > 2.5),
    "patch": F.pad(200 * create_noise()[:, :24, :24], (8, SIZE - 32, 8, SIZE - 32)),
}


@pytest.mark.parametrize("perturbation", PERTURBATIONS.values(), ids=PERTURBATIONS)
def test_match_external_images_accepts_perturbed_clean_images(tmp_path, clean_images, perturbation):
    write_images(tmp_path, clean_images, clean_images.get_images(range(3)), perturbation)
    images = match_external_images(tmp_path, clean_images)
    assert torch.equal(images.get_image("coffee"), to_tensor(read_image(tmp_path / "coffee.png")))


@pytest.mark.parametrize("perturbation", LARGE_PERTURBATIONS.values(), ids=LARGE_PERTURBATIONS)
def test_match_external_images_needs_epsilon_for_unbounded_perturbation(tmp_path, clean_images, perturbation):
    write_images(tmp_path, clean_images, clean_images.get_images(range(3)), perturbation)
    with pytest.raises(InputError, match="L2 or patch attack, pass --epsilon=254/255"):
        match_external_images(tmp_path, clean_images)
    assert len(match_external_images(tmp_path, clean_images, epsilon=parse_epsilon_levels("254/255"))) == 3


def crop_square(image):
    return transforms.CenterCrop(min(image.size))(image)


def resize_without_antialiasing(image):
    pixels = F.interpolate(to_tensor(crop_square(image))[None].float(), SIZE, mode="bilinear")
    return to_pil_image(pixels[0].round().byte())


PIPELINES = {
    "resized without cropping": transforms.Resize((SIZE, SIZE)),
    "resized to 109 pixels and cropped": transforms.Compose([transforms.Resize(109), transforms.CenterCrop(SIZE)]),
    "nearest filter": lambda image: crop_square(image).resize((SIZE, SIZE), Image.Resampling.NEAREST),
    "bilinear filter": lambda image: crop_square(image).resize((SIZE, SIZE), Image.Resampling.BILINEAR),
    "without antialiasing": resize_without_antialiasing,
    "BGR": lambda image: Image.merge("RGB", crop_square(image).resize((SIZE, SIZE)).split()[::-1]),
    "another image or crop": lambda image: image.crop((0, 0, 168, 168)).resize((SIZE, SIZE)),
}


@pytest.mark.parametrize("pipeline", PIPELINES)
def test_match_external_images_rejects_other_preprocessing_until_it_is_the_source(tmp_path, clean_images, pipeline):
    images = [to_tensor(PIPELINES[pipeline](read_original(name))) for name in FILENAMES]
    for name, perturbation in (("clean", 0), ("adversarial", 16 * create_noise().sign())):
        (tmp_path / name).mkdir()
        write_images(tmp_path / name, clean_images, images, perturbation)
    with pytest.raises(InputError, match="exceed the largest usual epsilon of 32/255.*usual causes.*--data.source"):
        match_external_images(tmp_path / "adversarial", clean_images)
    sources = load_image_files(list_source(str(tmp_path / "clean"), ClassMap()).entries, SIZE)
    assert len(match_external_images(tmp_path / "adversarial", sources)) == 3


def test_match_external_images_rejects_single_uncropped_image(tmp_path, clean_images):
    images = clean_images.get_images(range(3))
    images[1] = to_tensor(read_original("coffee.png").resize((SIZE, SIZE)))
    with pytest.raises(InputError, match="1 of 3 images.*no crop.*\n.*coffee.png"):
        match_external_images(write_images(tmp_path, clean_images, images), clean_images)


@pytest.mark.parametrize("epsilon", [16, 64])
def test_match_external_images_enforces_stated_epsilon(tmp_path, clean_images, epsilon):
    write_images(tmp_path, clean_images, clean_images.get_images(range(3)), epsilon * create_noise().sign())
    assert len(match_external_images(tmp_path, clean_images, epsilon=epsilon)) == 3
    with pytest.raises(InputError, match=f"3 of 3 images exceed .* {epsilon - 1}/255.*\n.*distance {epsilon}/255"):
        match_external_images(tmp_path, clean_images, epsilon=epsilon - 1)
