import csv
import struct
import zlib

import numpy as np
import pytest
import tifffile
from PIL import Image
from toys import color_model, png, read_rows, tinted

from tintproof import InputError, audit, load_data
from tintproof.data import decoding
from tintproof.data.decoding import decode


def test_decoding_policy(tmp_path):
    upright = tinted(0, 0).resize((6, 4))
    exif = Image.Exif()
    exif[0x0112] = 6
    upright.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "turned.png", exif=exif)
    assert decode(tmp_path / "turned.png", "").tobytes() == upright.tobytes()

    Image.new("RGBA", (1, 1), (0, 0, 0, 0)).save(tmp_path / "clear.png")
    assert decode(tmp_path / "clear.png", "").getpixel((0, 0)) == (255, 255, 255)

    for name in ("deep.png", "deep.pgm"):
        Image.fromarray(np.full((1, 1), 100 * 257, np.uint16)).save(tmp_path / name)
        assert decode(tmp_path / name, "").getpixel((0, 0)) == (100, 100, 100)


def test_prepare_gives_the_pixels_that_an_audit_sees(tmp_path):
    photo = np.random.default_rng(0).integers(1, 256, (8, 8, 3), dtype=np.uint8)
    (tag := Image.Exif())[0x0112] = 6
    Image.fromarray(photo).save(tmp_path / "sideways.png", exif=tag)
    Image.fromarray(photo).save(tmp_path / "sideways.tif", exif=tag)
    Image.fromarray(photo * 0).save(tmp_path / "clear.png", transparency=(0, 0, 0))
    tifffile.imwrite(tmp_path / "deep.tif", photo.astype(np.uint16) * 257, photometric="rgb")
    expected = {
        "sideways.png": np.rot90(photo, -1),
        "sideways.tif": np.rot90(photo, -1),
        "clear.png": 255,
        "deep.tif": photo,
    }
    for name, pixels in expected.items():
        for picture in (Image.open(tmp_path / name), decode(tmp_path / name, name)):
            assert ((color_model().prepare(picture) * 255).round().permute(1, 2, 0).numpy() == pixels).all(), name


@pytest.mark.parametrize("options", [{}, {"compression": "zlib"}, {"byteorder": ">"}])
def test_twelve_bits_in_sixteen_are_refused_until_named_and_then_keep_every_level(tmp_path, options):
    samples = np.random.default_rng(0).integers(4096, size=(8, 8, 3), dtype=np.uint16)
    tifffile.imwrite(tmp_path / "a.tif", samples, photometric="rgb", **options)
    with pytest.raises(InputError, match=r"a\.tif.*--bit-depth 12"):
        audit(color_model(), tmp_path, attacks="bgr", skip_unreadable=True)
    images = load_data(tmp_path, bit_depth=12)
    assert (np.asarray(images.decode(tmp_path / "a.tif", "")) == np.rint(samples / 4095 * 255)).all()

    tifffile.imwrite(tmp_path / "b.tif", samples * 16, photometric="rgb")  # Beside this one, the first is just dark.
    assert np.asarray(load_data(tmp_path).decode(tmp_path / "a.tif", "")).max() == 16


def test_odd_exif_blocks_leave_the_pixels_readable(tmp_path):
    entries = [(0x0112, 3, 1, b"\6\0\0\0"), (282, 2, 3, b"72\0\0")]  # Turned, with a resolution in text.
    odd = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + b"".join(struct.pack("<HHI4s", *each) for each in entries)
    for name, block, size in (("a.jpg", odd + bytes(4), (4, 6)), ("b.png", b"Exif\0\0junk junk", (6, 4))):
        Image.new("RGB", (6, 4)).save(tmp_path / name, exif=block)
        assert decode(tmp_path / name, name).size == size


def test_awkward_files_give_the_right_pixels(real_data):
    folder = real_data / "awkward"
    table = list(csv.DictReader((folder / "table.csv").read_text("utf-8").splitlines()))
    assert sorted(load_data(folder / "readable").ids) == sorted(row["file"] for row in table)
    for row in table:
        pixels = np.asarray(decode(folder / "readable" / row["file"], row["file"]), int)
        error = np.abs(pixels - np.asarray(Image.open(folder / "expected" / f"{row['file']}.png").convert("RGB")))
        assert error.max() <= int(row["max_error"]), row["file"]
        assert error.mean() <= float(row["mean_error"]), row["file"]
    for path in (folder / "damaged").iterdir():
        with pytest.raises(InputError, match=path.name):
            decode(path, path.name)


def claiming(width, height):
    """A PNG whose header promises this size."""
    header = b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    return png(0)[:12] + header + struct.pack(">I", zlib.crc32(header)) + png(0)[33:]


@pytest.mark.parametrize(("size", "message"), [((20_000, 20_000), "250,000,000 pixels"), ((60_000, 1), "as long as")])
def test_sizes_past_the_limit_are_refused_from_the_header(size, message):
    with pytest.raises(InputError, match=rf"big\.png is .*{message}"):
        decode(claiming(*size), "big.png")


@pytest.mark.filterwarnings("error")
def test_a_200_megapixel_photo_is_admitted_and_pillows_own_limit_stays(tmp_path):
    limit = Image.MAX_IMAGE_PIXELS
    Image.new("L", (16_320, 12_240), 90).save(tmp_path / "phone.jpg")
    picture = decode(tmp_path / "phone.jpg", "")
    assert (picture.size, picture.getpixel((9, 9)), Image.MAX_IMAGE_PIXELS) == ((16_320, 12_240), (90, 90, 90), limit)


def test_heic_works_with_its_extra_and_names_it_otherwise(model, tmp_path, monkeypatch):
    import pillow_heif

    pillow_heif.from_pillow(Image.new("RGB", (64, 48), (200, 40, 90))).save(tmp_path / "a.heic", quality=95)
    assert decode(tmp_path / "a.heic", "").getpixel((5, 5)) == pytest.approx((200, 40, 90), abs=3)
    monkeypatch.setattr(decoding, "_formats", lambda: ("JPEG", "PNG"))
    monkeypatch.setattr("tintproof.errors.find_spec", lambda name: None)
    with pytest.raises(InputError, match=r"a\.heic needs tintproof's heic extra"):
        audit(model, tmp_path, skip_unreadable=True)


def test_skipped_images_are_listed_and_left_out_of_every_attack(model, colors, tmp_path):
    (colors / "red/cut.png").write_bytes(png(0)[:100])
    (colors / "red/gone.png").symlink_to("nowhere")
    with pytest.raises(InputError, match=r"\.png .*--skip-unreadable"):
        audit(model, colors, attacks="bgr")
    report = audit(model, colors, tmp_path / "run", attacks=["bgr", "hue", "ccp-worst"], skip_unreadable=True)
    assert (report.provenance.data.passed_over, [*report.provenance.data.unreadable]) == (
        {"unreadable": 2},
        ["red/cut.png", "red/gone.png"],
    )
    assert {report.images, len({row["image_id"] for row in read_rows(tmp_path / "run")})} == {30}
    assert "red/cut.png is damaged" in (tmp_path / "run/report.html").read_text("utf-8")
