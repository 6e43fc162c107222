"""Image preprocessing, from a file to a model's pixels. Training and prediction both use it."""

from os import PathLike

import numpy as np
import torch
from PIL import Image, ImageOps, UnidentifiedImageError
from torch import Tensor

from plugformer.registry.contracts.parts import ImageFormat
from plugformer.registry.errors import ConfigError, InputError

MODES = {1: "L", 3: "RGB", 4: "RGBA"}


def read_image(path: str | PathLike[str], wanted: ImageFormat) -> Tensor:
    """[channels, height, width] in float32: turned upright, resized and normalised."""
    if wanted.channels not in MODES:
        raise ConfigError(f"embedding.channels={wanted.channels} cannot come from an image file. Use 1, 3 or 4.")
    try:
        with Image.open(path) as stored:
            image = _eight_bit(ImageOps.exif_transpose(stored), stored.format)
            resample = Image.Resampling[wanted.resample.upper()]
            image = image.convert(MODES[wanted.channels]).resize((wanted.width, wanted.height), resample)
    except UnidentifiedImageError:
        raise InputError(f"{path} is not an image. Give a PNG, JPEG or other file that Pillow reads.") from None
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        raise InputError(f"{path} cannot be read as an image: {getattr(error, 'strerror', None) or error}") from None
    pixels = torch.from_numpy(np.array(image, dtype=np.float32)).view(wanted.height, wanted.width, -1) / 255
    return ((pixels - torch.tensor(wanted.mean)) / torch.tensor(wanted.std)).permute(2, 0, 1).contiguous()


def _eight_bit(image: Image.Image, format: str | None) -> Image.Image:
    """Pillow converts deeper pixels by clipping them at 255, where they need scaling."""
    if image.mode.startswith("I;16") or (image.mode, format) == ("I", "PPM"):  # the second is a 16-bit PGM
        return Image.fromarray((np.asarray(image) // 257).astype(np.uint8))
    if image.mode in ("I", "F"):
        values = np.asarray(image)
        if values.min() < 0 or values.max() > 255 or (image.mode == "F" and 0 < values.max() <= 1):
            raise ValueError("its 32-bit pixels are not on a scale of 0 to 255. Save it with 8 or 16 bits.")
    return image
