import csv
import struct
import zlib

import numpy as np
import pytest
from PIL import Image
from toys import png, read_rows, tinted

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
