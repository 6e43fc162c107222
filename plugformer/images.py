"""From an image file to a model's pixels. Training and prediction both come through here."""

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
            image = ImageOps.exif_transpose(stored)
            if image.mode.startswith("I;16"):  # converting would clip 16-bit grey at 255
                image = Image.fromarray((np.asarray(image) // 257).astype(np.uint8))
            resample = Image.Resampling[wanted.resample.upper()]
            image = image.convert(MODES[wanted.channels]).resize((wanted.width, wanted.height), resample)
    except UnidentifiedImageError:
        raise InputError(f"{path} is not an image. Give a PNG, JPEG or other file that Pillow reads.") from None
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        raise InputError(f"{path} cannot be read as an image: {getattr(error, 'strerror', None) or error}") from None
    pixels = torch.from_numpy(np.array(image, dtype=np.float32)).view(wanted.height, wanted.width, -1) / 255
    return ((pixels - torch.tensor(wanted.mean)) / torch.tensor(wanted.std)).permute(2, 0, 1).contiguous()
