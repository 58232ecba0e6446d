import pytest
from toys import COLORS, accuracy

from tintproof import InputError, load_data, perturb

ROWS = [(f"{color}/{number}.png", color) for color in COLORS for number in range(10)]


def lines(form="{},{}"):
    return "\n".join(form.format(*row) for row in ROWS)


SAVED = {
    "clean": f"path,label\n{lines()}\n",
    "byte-order mark and CRLF": f"\ufeffpath,label\n{lines()}\n".replace("\n", "\r\n"),
    "semicolons": f"sep=;\npath;label;\n{lines('{};{};')}",
    "tabs": "path\tlabel\n" + lines("{}\t{}"),
    "empty rows": f"\n,\npath,label\n\n{lines()}\n,\n , \n",
    "a title": f"Test images, final; March\n\npath,label\n{lines()}",
    "other headers": f"File Name, CLASS ,Notes\n{lines('{}, {} ,ok')}",
    "unknown headers": f"Foto;Farbe\n{lines('{};{}')}",
    "no header": lines(),
    "label first, beside an index": f",label,path\n{lines('7,{1},{0}')}",
    "backslashes": "path,label\n" + lines("./{},{}").replace("/", "\\"),
    "quotes": '"path","label"\n' + lines('"{}","{}"'),
    "two files joined": f"path,label\n{lines()}\npath,label\n{lines()}",
}


def listed(folder, text, **options):
    (folder / "list.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    return load_data(folder / "list.csv", **options)


@pytest.mark.parametrize("way", SAVED)
def test_a_manifest_gives_what_the_folders_give(colors, way):
    assert listed(colors, SAVED[way]).fingerprint == load_data(colors).fingerprint


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("path,label\nred/0.png,red\nred/0.png,blue", "line 3: red/0.png is 'blue', and above 'red'"),
        ("path,label\nred/0.png,red\nTotal,1", "line 3: 'Total'"),
        ("path,label\n,red\nred/0.png,red", "line 2: ''"),
        ("path,label\nred/0.png,red, dark", "line 2 has more cells"),
        ("path,color,shade\nred/0.png,red,dark", "--label-column with one of 'color', 'shade'"),
        ("id,label\n17,red", "lists no image files"),
        ("path,label\nred/0.png,rouge é".encode("cp1252"), "UTF-8"),
        ("path,label\nred/0.png,red".encode("utf-16"), "UTF-8"),
    ],
)
def test_what_is_unclear_is_named(colors, text, message):
    with pytest.raises(InputError, match=rf"list\.csv.*{message}"):
        listed(colors, text)


def test_splits_a_chosen_column_and_rows_without_labels(model, colors):
    text = "path,a,b,split\nred/0.png,x,0.0,Val\nblue/0.png,x,2.0,val\nred/1.png,x,-1,val\n"
    text += "red/2.png,x,,val\ngreen/0.png,x,1,train"
    images = listed(colors, text, label_column="b")
    assert (images.split, images.ids, images.passed_over) == ("val", ["blue/0.png", "red/0.png"], {"no label": 2})
    assert accuracy(model, images, label_order="index") == 1


def test_accents_as_a_mac_composes_them(model, colors):
    (colors / "red/0.png").rename(colors / "red/caf\u00e9.png")
    assert accuracy(model, listed(colors, "red/cafe\u0301.png,red")) == 1


def test_a_missing_file_is_named(model, colors):
    with pytest.raises(InputError, match=r"gone\.png cannot be opened"):
        accuracy(model, listed(colors, "red/0.png,red\nred/gone.png,red"))


def test_no_path_leads_perturb_out_of_its_folder(colors, tmp_path):
    (tmp_path / "lists").mkdir()
    images = listed(tmp_path / "lists", f"path\n../colors/red/0.png\n{colors}/blue/0.png")
    before = set(tmp_path.rglob("*"))
    perturb(images, tmp_path / "out")
    written = sorted(path.relative_to(tmp_path).as_posix() for path in set(tmp_path.rglob("*.png")) - before)
    assert written == ["out/blue/0.png.png", "out/red/0.png.png"]
