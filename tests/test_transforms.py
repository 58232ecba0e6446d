import pickle

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset
from torchvision import tv_tensors
from torchvision.transforms import v2
from toys import PLAIN, lamp_model, write_lamp_folders

from tintproof import InputError, RandomCCP, RandomLight, audit, load_data, load_model
from tintproof.color.camera import SHOT_PARAMETERS, Lights, draw_shots, photographed
from tintproof.conditions import read_conditions
from tintproof.demo import PHOTOS

IMAGE = torch.randint(30, 120, (3, 4, 4), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(params=[RandomCCP, RandomLight])
def kind(request):
    return request.param


def distinct(images):
    return len(images.flatten(1).unique(dim=0))


def test_draws_the_papers_matrices():
    """An image of the three primaries shows the matrix itself."""
    primaries = torch.eye(3).view(1, 3, 1, 3).expand(4000, -1, -1, -1)
    weights = RandomCCP(p=1, scale=1, bias=51)(primaries).sub(0.2).mul(3)
    assert (weights.min(), weights.max(), weights.mean(), weights.var()) == pytest.approx((0, 1, 0.5, 1 / 12), abs=0.01)


def test_each_image_of_a_batch_has_its_own_draw_and_chance(kind):
    batch = IMAGE.expand(400, -1, -1, -1)
    result = kind(p=0.25)(batch)
    changed = (result != batch).flatten(1).any(1)
    assert 70 < changed.sum() < 130
    assert distinct(result[changed]) >= changed.sum() - 8  # Two images may draw the same one of 1,024 lights.


def test_a_clip_has_one_draw(kind):
    clip = kind(p=1)(tv_tensors.Video(IMAGE.repeat(5, 1, 1, 1)))
    assert (type(clip), distinct(clip), torch.equal(clip[0], IMAGE)) == (tv_tensors.Video, 1, False)
    clips = kind(p=1)(tv_tensors.Video(IMAGE.repeat(3, 5, 1, 1, 1)))
    assert (distinct(clips), distinct(clips.flatten(0, 1))) == (3, 3)


def test_masks_boxes_and_labels_pass_through(kind):
    target = {
        "mask": tv_tensors.Mask(IMAGE.clone()),
        "boxes": tv_tensors.BoundingBoxes([[0, 0, 2, 2]], format="XYXY", canvas_size=(4, 4)),
        "labels": torch.tensor([1]),
    }
    image, passed = kind(p=1)(tv_tensors.Image(IMAGE), target)
    assert (type(image), torch.equal(image, IMAGE)) == (tv_tensors.Image, False)
    assert all(passed[key] is target[key] for key in target)


def test_pictures_and_tensors_agree(kind):
    picture = kind(p=1)(v2.functional.to_pil_image(IMAGE))
    torch.manual_seed(0)
    assert torch.equal(v2.functional.pil_to_tensor(picture), kind(p=1)(IMAGE))


def test_gray_pictures_always_come_out_in_one_mode(kind):
    gray = Image.new("L", (2, 2), 90)
    assert kind(p=0)(gray).getpixel((0, 0)) == (90, 90, 90)
    assert kind(p=1)(gray).mode == "RGB"


class Copies(Dataset):
    def __init__(self, transform):
        self.transform = transform

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return self.transform(IMAGE)


@pytest.mark.filterwarnings("ignore:This DataLoader", "ignore:This process")
@pytest.mark.parametrize("persistent", [False, True])
def test_workers_and_epochs_draw_apart(kind, persistent):
    transform = pickle.loads(pickle.dumps(v2.Compose([kind(p=1)])))
    loader = DataLoader(Copies(transform), 2, num_workers=2, persistent_workers=persistent)
    assert distinct(torch.cat([*loader, *loader])) == 16


def test_mistakes_are_refused(kind):
    with pytest.raises(InputError, match="probability"):
        kind(p=50)
    with pytest.raises(InputError, match="before normalizing"):
        v2.Compose([v2.Normalize([0.5] * 3, [0.2] * 3), kind(p=1)])(IMAGE / 255)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float32, torch.bfloat16])
def test_tables_give_the_camera_models_colors(dtype):
    photo = v2.functional.pil_to_tensor(Image.open(PHOTOS / "coffee.jpg").resize((40, 30))).expand(64, -1, -1, -1)
    shots = draw_shots(read_conditions("microscope,noise=0"), torch.rand(64, SHOT_PARAMETERS))
    draws = torch.stack([(torch.arange(64) + 0.5) / 64, torch.zeros(64)], 1)
    shifted = Lights(shots).on_images(v2.functional.to_dtype(photo, dtype, scale=True), draws)
    errors = v2.functional.to_dtype(shifted, torch.float32, scale=True) - photographed(photo / 255, shots).clamp(0, 1)
    assert (shifted.dtype, errors.abs().mean() * 255 < 2) == (dtype, True)


def test_pictures_and_floats_get_the_same_noise_in_the_dark():
    light, gray = RandomLight("stops=-3"), torch.full((3, 500, 500), 150, dtype=torch.uint8)
    from_levels, from_floats = (light.shift(each, (0, 0.9)).float() for each in (gray, gray / 255))
    torch.testing.assert_close(torch.std_mean(from_levels), torch.std_mean(255 * from_floats), atol=0.3, rtol=0)
    assert 2 < from_levels.std() < 4


def test_it_keeps_alpha_and_takes_arrays_and_empty_batches():
    light = RandomLight("stops=-2,noise=0", p=1)
    assert light(Image.new("RGBA", (2, 2), (200, 200, 200, 7))).getpixel((0, 0)) == pytest.approx(
        (106, 106, 106, 7), abs=1
    )
    assert np.abs(light.shift(np.full((5, 2, 2, 3), 200, np.uint8), np.zeros((5, 2))) - 106.0).max() <= 1
    assert light.shift(torch.empty(0, 3, 4, 4), torch.empty(0, 2)).shape == (0, 3, 4, 4)
    with pytest.raises(InputError, match="conditions= 'inside'"):
        RandomLight("inside")


def test_a_run_gives_its_conditions_and_more_of_what_hurt(tmp_path):
    """Only the dark half of these conditions harms a model that calls too much dim."""
    model, data = lamp_model(), write_lamp_folders(tmp_path / "data", 50)
    model.network.threshold.data.fill_(5)
    audit(model, data, tmp_path / "run", suite="camera", conditions="stops=-0.7..0.7")
    gray = torch.full((1000, 3, 4, 4), 128, dtype=torch.uint8)
    plain, weighted = (
        each(gray).float().mean((1, 2, 3))
        for each in (RandomLight("stops=-0.7..0.7", 1), RandomLight.from_run(tmp_path / "run", 1))
    )
    assert ((plain < 128).float().mean(), (weighted < 128).float().mean()) == pytest.approx((0.5, 0.75), abs=0.06)
    assert 98 < weighted.min() < weighted.max() < 162


def test_a_run_leaves_out_hues_that_turn_one_class_into_another():
    def oranges_and_lemons(images):
        """Gray things are safe. An orange passes for a lemon once its hue is 15 degrees further."""
        _, green, blue = images.mean((2, 3)).unbind(1)
        return 50 * torch.stack([0.7 - green, green - 0.7, blue - 0.3], 1)

    colors, labels = np.array([(250, 160, 0), (250, 250, 0), (180, 180, 180), (190, 190, 190)]), [0, 1, 2, 2] * 40
    pixels = np.tile(colors, (40, 1))[:, None, None] + np.random.default_rng(0).integers(0, 5, (160, 8, 8, 1))
    model = load_model(oranges_and_lemons, preprocessing=PLAIN, classes="orange,lemon,stone")
    data = load_data((pixels.astype(np.uint8), np.array(labels)), classes=model.classes)
    report = audit(model, data, suite="camera", conditions="hue=-15..15", full_budget=True)
    oranges = torch.tensor([250, 160, 0]).view(1, 3, 1, 1).expand(500, 3, 4, 4) / 255
    plain, careful = (each(oranges) for each in (RandomLight("hue=-15..15", 1), RandomLight.from_run(report, 1)))
    assert (oranges_and_lemons(plain).argmax(1).any(), oranges_and_lemons(careful).argmax(1).any()) == (True, False)
