import numpy as np
import pytest
import torch
from PIL import Image

from plugformer import ImageFormat, InputError
from plugformer.data.pixels import read_image

GREY = ImageFormat(1, 2, 1, (0.5,), (0.25,), "nearest")


@pytest.mark.parametrize("mode", ["L", "RGB", "RGBA", "P", "I;16"])
def test_every_mode_gives_the_same_pixels(mode, tmp_path):
    grey = np.array([[51, 255]], dtype=np.uint8)
    image = Image.fromarray(grey.astype(np.uint16) * 257) if mode == "I;16" else Image.fromarray(grey).convert(mode)
    image.save(tmp_path / "a.png")
    torch.testing.assert_close(read_image(tmp_path / "a.png", GREY), torch.tensor([[[-1.2, 2.0]]]))


def test_deep_pixels_are_scaled_or_refused_and_never_clipped(tmp_path):
    (tmp_path / "a.pgm").write_bytes(b"P5 2 1 65535\n" + bytes([51, 51, 255, 255]))
    Image.fromarray(np.array([[51, 255]], dtype=np.float32)).save(tmp_path / "a.tiff")
    for name in ("a.pgm", "a.tiff"):
        torch.testing.assert_close(read_image(tmp_path / name, GREY), torch.tensor([[[-1.2, 2.0]]]))
    for values in (np.array([[0.2, 1.0]], dtype=np.float32), np.array([[300, 70000]], dtype=np.int32)):
        Image.fromarray(values).save(tmp_path / "b.tiff")
        with pytest.raises(InputError, match="32-bit pixels"):
            read_image(tmp_path / "b.tiff", GREY)


def test_a_photo_taken_sideways_is_turned_upright(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6  # to be turned clockwise
    Image.fromarray(np.array([[255], [51]], dtype=np.uint8)).save(tmp_path / "a.png", exif=exif)
    torch.testing.assert_close(read_image(tmp_path / "a.png", GREY), torch.tensor([[[-1.2, 2.0]]]))


def test_bad_files_are_named(tmp_path):
    (tmp_path / "text.png").write_text("hello")
    Image.effect_noise((64, 64), 50).save(cut := tmp_path / "cut.png")
    cut.write_bytes(cut.read_bytes()[:500])
    for name in ("text.png", "cut.png", "missing.png"):
        with pytest.raises(InputError, match=name):
            read_image(tmp_path / name, GREY)
