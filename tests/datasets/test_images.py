"""Pictures and folders as people have them."""

import numpy as np
import pillow_heif
import pytest
from PIL import Image

from coopkit.utils import images
from coopkit.utils.errors import DataError
from coopkit.utils.images import list_images, open_image, to_rgb

RED, GREY, WHITE, BLACK = (200, 30, 30), (100, 100, 100), (255, 255, 255), (0, 0, 0)


def flat(mode, colour):
    return Image.new(mode, (64, 32), colour)


@pytest.mark.parametrize(
    ("file", "image", "colour"),
    [
        ("é a.JPG", flat("RGB", RED), RED),
        ("a.webp", flat("RGB", RED), RED),
        ("a.png", flat("L", 100), GREY),
        ("a.bmp", flat("1", 1), WHITE),
        ("a.gif", flat("RGB", RED).quantize(), RED),
        ("a.jpg", flat("RGB", RED).convert("CMYK"), RED),
        ("a.png", flat("I;16", 100 * 257), GREY),
        ("a.tif", Image.fromarray(np.full((32, 64), 100 * 257, ">u2")), GREY),
        ("a.pgm", flat("I;16", 100 * 257), GREY),
        ("a.tif", flat("I", 100), GREY),
        ("a.tif", flat("F", 100 / 255), GREY),
        ("a.png", flat("RGBA", (0, 0, 0, 155)), GREY),
        ("a.png", flat("LA", (0, 155)), GREY),
    ],
)
def test_every_kind_of_picture_keeps_its_colour(tmp_path, file, image, colour):
    image.save(tmp_path / file)
    opened = open_image(tmp_path / file)
    assert (opened.mode, opened.size) == ("RGB", (64, 32))
    assert opened.getpixel((5, 5)) == pytest.approx(colour, abs=4)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF", "HEIF"])
def test_rotation_is_applied_once_whatever_the_suffix(tmp_path, kind):
    pillow_heif.register_heif_opener()
    image, exif = flat("RGB", GREY), Image.Exif()
    image.paste(RED, (0, 0, 32, 32))
    exif[0x0112] = 6  # shown turned clockwise, so the left half is on top
    image.save(tmp_path / "a.jpg", kind, exif=exif.tobytes())
    opened = open_image(tmp_path / "a.jpg")
    assert opened.size == to_rgb(opened).size == (32, 64)
    assert opened.getpixel((16, 8)) == pytest.approx(RED, abs=12)


@pytest.mark.parametrize("file", ["a.jpg", "a.png", "a.webp"])
def test_damaged_exif_does_not_lose_the_picture(tmp_path, file):
    flat("RGB", RED).save(tmp_path / file, exif=b"Exif\0\0not a TIFF header")
    assert open_image(tmp_path / file).getpixel((5, 5)) == pytest.approx(RED, abs=4)


@pytest.mark.parametrize(("ink", "paper"), [(BLACK, WHITE), (WHITE, BLACK)])
def test_drawing_on_a_transparent_ground_stays_visible(ink, paper):
    image = flat("RGBA", (*ink, 0))
    image.putpixel((1, 1), (*ink, 255))
    assert (to_rgb(image).getpixel((1, 1)), to_rgb(image).getpixel((0, 0))) == (ink, paper)


def test_transparent_palette_entry(tmp_path):
    image = flat("P", 0)
    image.putpalette([*BLACK, *RED])
    image.putpixel((1, 1), 1)
    image.save(tmp_path / "a.png", transparency=0)
    assert [open_image(tmp_path / "a.png").getpixel((x, x)) for x in (0, 1)] == [WHITE, RED]


def test_unreadable_files_are_named(tmp_path):
    Image.effect_noise((64, 64), 50).save(tmp_path / "whole.jpg")
    (tmp_path / "cut.jpg").write_bytes((tmp_path / "whole.jpg").read_bytes()[:1000])
    (tmp_path / "empty.jpg").touch()
    flat("RGB", RED).save(tmp_path / "program.jpg", "EPS")
    causes = {"cut": "truncated", "empty": "not an image", "program": "not an image", "absent": "No such file"}
    for name, cause in causes.items():
        with pytest.raises(DataError, match=rf"{name}\.jpg.*{cause}"):
            open_image(tmp_path / f"{name}.jpg")


@pytest.mark.parametrize("side", [13_300, 60_000])
def test_too_many_pixels_are_refused_from_the_header(tmp_path, side):
    (tmp_path / "huge.pgm").write_bytes(f"P5 {side} {side} 255\n".encode())
    with pytest.raises(DataError, match=f"more than {images.MAX_PIXELS:,} pixels"):
        open_image(tmp_path / "huge.pgm")


def test_listing_a_folder(tmp_path, caplog):
    pictures = ["B.JPG", "é 1.heic", "sub/a.png"]
    passed_over = [".DS_Store", "._B.JPG", "Thumbs.db", "__MACOSX/B.JPG", "notes.txt"]
    for name in [*pictures, *passed_over, "raw.CR2"]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "sub/loop").symlink_to(tmp_path)
    (tmp_path / "via").symlink_to(tmp_path / "sub")
    assert list_images(tmp_path) == [str(tmp_path / name) for name in [*pictures, "via/a.png"]]
    assert "Left out 1 file(s)" in caplog.text
    assert "raw.CR2" in caplog.text
