"""Boxes land where each labeling tool and each detector's own library puts them."""

import json

import cv2
import numpy as np
import onnx
import pytest
import torch
import transformers
from onnx import TensorProto, helper, numpy_helper
from PIL import Image, ImageOps
from torchvision.ops import box_convert

import tintproof
from tintproof import InputError, load_data, load_model

BOX = [0.25, 0.25, 0.75, 0.5]
LINE = "0 0.5 0.375 0.5 0.25"
PLAIN = {"size": 64, "mean": 0, "std": 1}


def write(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        if content is None:
            Image.new("RGB", (80, 40), "gray").save(root / name)
        else:
            (root / name).write_text(content)
    return root


def voc(difficult=0, size="<width>80</width><height>40</height>"):
    corners = "<xmin>21</xmin><ymin>11</ymin><xmax>60</xmax><ymax>20</ymax>"
    part = f"<part><name>ear</name><bndbox>{corners}</bndbox></part>"
    cat = f"<object><name>cat</name><difficult>{difficult}</difficult>{part}<bndbox>{corners}</bndbox></object>"
    return f"<annotation><filename>old.jpg</filename><size>{size}</size>{cat}</annotation>"


LAYOUTS = {
    "VOC": {"JPEGImages/a.jpg": None, "Annotations/a.xml": voc(), "ImageSets/Main/val.txt": "a\n"},
    "labelImg, XML": {"a.jpg": None, "a.xml": voc(size="<width>0</width><height>0</height>")},
    "Roboflow, VOC": {"valid/a.jpg": None, "valid/a.xml": voc(), "train/b.jpg": None, "train/b.xml": voc()},
    "labelImg, YOLO": {"a.jpg": None, "a.txt": LINE, "classes.txt": "cat"},
    "Label Studio": {"images/a.jpg": None, "labels/a.txt": LINE, "classes.txt": "cat", "notes.json": "{}"},
    "CVAT, YOLO 1.1": {"obj_train_data/a.jpg": None, "obj_train_data/a.txt": LINE, "obj.names": "cat"},
    "Roboflow, Darknet": {"valid/a.jpg": None, "valid/a.txt": LINE, "valid/_darknet.labels": "cat"},
    "CVAT, Ultralytics": {
        "images/Validation/a.jpg": None,
        "labels/Validation/a.txt": LINE,
        "Validation.txt": "data/images/Validation/a.jpg",
        "data.yaml": "Validation: Validation.txt\npath: .\nnames: {0: cat}",
    },
    "Roboflow, YOLOv8": {
        "valid/images/a.jpg": None,
        "valid/labels/a.txt": LINE,
        "data.yaml": "train: ../train/images\nval: ../valid/images\ntest: ../test/images\nnames: [cat]",
    },
    "from another machine": {
        "images/val/a.jpg": None,
        "labels/val/a.txt": LINE,
        "data.yaml": "path: /content/pets\nval: C:\\pets\\images\\val\nnames: [cat]",
    },
    "pose": {
        "images/val/a.jpg": None,
        "labels/val/a.txt": f"{LINE} 0.9 0.9 2",
        "data.yaml": "val: images/val\nkpt_shape: [1, 3]\nnames: [cat]",
    },
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_tools_export_gives_the_same_box(tmp_path, layout):
    images = load_data(write(tmp_path, LAYOUTS[layout]))
    assert (len(images), list(images.class_names)) == (1, ["cat"])
    assert images.annotations[0].tolist() == [pytest.approx([*BOX, 1, 0])]


def test_a_difficult_object_is_not_expected(tmp_path):
    assert load_data(write(tmp_path, {"a.jpg": None, "a.xml": voc(difficult=1)})).annotations[0][0, 4] == 0


@pytest.mark.parametrize(
    "labels",
    [{"labels/a.txt": LINE}, {"images/a.json": '{"shapes": []}'}, {"annotations.xml": "<annotations></annotations>"}],
)
def test_annotations_that_nothing_reads_are_an_error(tmp_path, labels):
    root = write(tmp_path, {"images/a.jpg": None} | labels)
    with pytest.raises(InputError, match="looks like labels"):
        load_data(root)
    assert len(load_data(root, labeled=False)) == 1


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        ("path: {root}/night\nval: images/val", "night"),
        ("val: ../night/images/val", "night"),
        ("path: ../datasets/night\nval: images/val", None),
        ("train: images/val\nval: images/vall", None),
        ("val: [images/val, images/nigth]", None),
    ],
)
def test_a_yaml_leads_where_it_says_or_is_refused(tmp_path, text, wanted):
    for name in ("day", "night"):
        write(tmp_path / name, {f"images/val/{name}.jpg": None, f"labels/val/{name}.txt": LINE})
    file = write(tmp_path, {"day/other.yaml": text.format(root=tmp_path) + "\nnames: [cat]"}) / "day/other.yaml"
    if wanted:
        assert (load_data(file).ids, load_data(file).label_kind) == ([f"images/val/{wanted}.jpg"], "boxes")
    else:
        with pytest.raises(InputError, match="Mend that path"):
            load_data(file)


def coco(root, size, bbox, ids=(1,), categories=("cat",)):
    images = [{"id": each, "file_name": "a.jpg", "width": size[0], "height": size[1]} for each in ids]
    named = [{"id": number, "name": name} for number, name in enumerate(categories)]
    boxes = [{"image_id": 1, "category_id": len(named) - 1, "bbox": bbox}]
    return write(root, {"a.json": json.dumps({"images": images, "categories": named, "annotations": boxes})})


@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
@pytest.mark.parametrize("is_drawn_upright", [True, False])
def test_boxes_follow_a_photo_that_exif_turns(tmp_path, orientation, is_drawn_upright):
    stored, exif = Image.new("L", (80, 40)), Image.Exif()
    stored.paste(255, (8, 8, 72, 24))
    exif[274] = orientation
    stored.save(tmp_path / "a.jpg", exif=exif, quality=100)
    upright = ImageOps.exif_transpose(Image.open(tmp_path / "a.jpg")).point(lambda level: 255 * (level > 128))
    left, top, right, bottom = upright.getbbox() if is_drawn_upright else (8, 8, 72, 24)
    images = load_data(coco(tmp_path, (80, 40), [left, top, right - left, bottom - top]))
    assert images.annotations[0][0, :4] == pytest.approx(np.divide(upright.getbbox(), upright.size * 2))


@pytest.mark.parametrize(("size", "bbox"), [((160, 80), [40, 20, 80, 20]), ((40, 20), [20, 10, 40, 10])])
def test_boxes_belong_to_the_size_that_they_fit(tmp_path, size, bbox):
    images = load_data(coco(write(tmp_path, {"a.jpg": None}), size, bbox))
    assert images.annotations[0][0, :4] == pytest.approx(BOX)


def test_repeated_ids_are_refused_and_an_unused_namesake_is_dropped(tmp_path):
    write(tmp_path, {"a.jpg": None})
    assert load_data(coco(tmp_path, (80, 40), [0, 0, 9, 9], categories=("cat", "cat"))).class_names == ["cat"]
    with pytest.raises(InputError, match="several images with the id 1"):
        load_data(coco(tmp_path, (80, 40), [0, 0, 9, 9], ids=(1, 1)))


def candidates(objectness, classes=2):
    """Two overlapping candidates for one object in the middle of 64x64, among many empty ones."""
    rows = torch.zeros(1, 50, 4 + objectness + classes)
    rows[0, :2, :4], rows[0, :2, -1] = torch.tensor([[32, 28, 32, 8], [33, 28, 32, 8]]), torch.tensor([0.9, 0.8])
    if objectness:
        rows[0, :2, 4] = 1
    return rows


@pytest.mark.parametrize(
    ("output", "classes"),
    [
        (candidates(0).mT, None),
        (candidates(0).mT, "a,b"),
        (candidates(0), "a,b"),
        (candidates(1), "a,b"),
        (candidates(1, 1), "cat"),
        (candidates(0).mT / torch.tensor([64, 64, 64, 64, 1, 1])[:, None], None),
    ],
    ids=["v8", "v8, named", "v8, transposed", "v5", "v5, one class", "in shares"],
)
def test_raw_candidates_are_suppressed_and_placed_within_the_letterbox(output, classes):
    model = load_model(lambda images: output.expand(len(images), -1, -1), preprocessing=PLAIN, classes=classes)
    first, second = model(model.prepare(Image.new("RGB", (80, 40)))[None])[0, :2].tolist()
    assert first == pytest.approx([*BOX, 0.9, 0 if classes == "cat" else 1])
    assert second[5] == -1


@pytest.mark.parametrize(
    "result",
    [candidates(1), {"logits": torch.zeros(1, 2, 3), "pred_boxes": torch.zeros(1, 2, 4)}],
    ids=["yolo", "detr"],
)
def test_a_layout_that_only_the_class_count_could_tell_is_not_guessed(result):
    with pytest.raises(InputError, match="--classes"):
        load_model(lambda images: result, preprocessing=PLAIN)(torch.zeros(1, 3, 64, 64))


def test_the_yolo_letterbox_is_opencvs_and_no_shift_reaches_its_padding():
    pixels, seen = np.random.default_rng(0).integers(0, 255, (90, 200, 3), np.uint8), []

    def detector(images):
        seen.append(images)
        return candidates(0).mT.expand(len(images), -1, -1)

    model = load_model(detector, preprocessing=PLAIN)
    model(model.prepare(Image.fromarray(pixels))[None])
    wanted = cv2.copyMakeBorder(cv2.resize(pixels, (64, 29)), 17, 18, 0, 0, cv2.BORDER_CONSTANT, value=[114] * 3)
    assert np.abs(seen[-1][0].permute(1, 2, 0).numpy() * 255 - wanted).max() < 1.01
    tintproof.audit(model, [Image.fromarray(pixels)], attacks="exposure:stops=-2")
    assert (seen[-1][..., :17, :] * 255).round().unique().tolist() == [114]


def exported(path, output, **metadata):
    """Its batch is free, but it fills only the first image, as a file with suppression inside does."""
    nodes = [
        helper.make_node("ReduceMean", ["images"], ["mean"], keepdims=0),
        helper.make_node("Mul", ["mean", "zero"], ["nothing"]),
        helper.make_node("Add", ["rows", "nothing"], ["output0"]),
    ]
    values = [numpy_helper.from_array(np.float32(each), name) for name, each in (("rows", output), ("zero", 0))]
    ends = [
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)]
        for name, shape in (("images", ["batch", 3, 64, 64]), ("output0", None))
    ]
    model = helper.make_model(
        helper.make_graph(nodes, "toy", *ends, values), opset_imports=[helper.make_opsetid("", 17)], ir_version=9
    )
    about = {"author": "Ultralytics", "task": "detect", "imgsz": "[64, 64]", "names": "{0: 'dog', 1: 'cat'}"}
    helper.set_model_props(model, about | {"batch": "1", "args": "{'nms': True}"} | metadata)
    onnx.save(model, path)
    return path


@pytest.mark.parametrize(
    ("row", "head"),
    [
        ([16, 24, 48, 32, 0.9, 1], "Detect"),
        ([0.5, 0.375, 0.5, 0.25, 0.9, 1], "RTDETRDecoder"),
        ([0.5, 0.375, 0.5, 0.25, 0.1, 0.9], "RTDETRDecoder"),
    ],
)
def test_each_ultralytics_export_finds_the_box_in_every_image_of_a_batch(tmp_path, row, head):
    model = load_model(exported(tmp_path / "best.onnx", [[row]], head=head))
    rows = model(model.prepare(Image.new("RGB", (80, 40))).expand(3, -1, -1, -1))
    assert rows[:, 0].tolist() == [pytest.approx([*BOX, 0.9, 1])] * 3


def test_a_padding_processor_gives_transformers_own_boxes(tmp_path):
    backbone = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1], out_features=["stage1"])
    sizes = {"d_model": 16, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8}
    config = transformers.DetrConfig(
        backbone_config=backbone, num_queries=1, id2label={0: "cat"}, init_std=1.0, **sizes
    )
    network = transformers.DetrForObjectDetection(config).eval()
    padding = {"size": {"max_height": 64, "max_width": 64}, "do_pad": True, "pad_size": {"height": 64, "width": 64}}
    processor = transformers.DetrImageProcessor(**padding)
    network.save_pretrained(tmp_path), processor.save_pretrained(tmp_path)
    picture = Image.fromarray(np.random.default_rng(0).integers(0, 255, (40, 80, 3), np.uint8))

    in_the_square = box_convert(network(**processor(picture, return_tensors="pt")).pred_boxes[0, 0], "cxcywh", "xyxy")
    model = load_model(tmp_path)
    ours = model(model.prepare(picture)[None])[0, 0, :4]
    assert torch.allclose(ours, in_the_square * torch.tensor([1, 2, 1, 2]), atol=1e-3)


def test_yolov8n_scores_as_an_independent_script_has_it(real_data):
    report = tintproof.audit(
        real_data / "weights/yolov8n_int8.onnx", real_data / "coco128.zip", attacks="hue:degrees=5,images=1"
    )
    assert report.clean.score == pytest.approx(0.408, abs=0.005)
