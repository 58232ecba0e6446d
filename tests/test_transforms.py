import pickle

import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset
from torchvision import tv_tensors
from torchvision.transforms import v2

from tintproof import InputError, RandomCCP

IMAGE = torch.randint(30, 120, (3, 4, 4), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def distinct(images):
    return len(images.flatten(1).unique(dim=0))


def test_draws_the_papers_matrices():
    """An image of the three primaries shows the matrix itself."""
    primaries = torch.eye(3).view(1, 3, 1, 3).expand(4000, -1, -1, -1)
    weights = RandomCCP(p=1, scale=1, bias=51)(primaries).sub(0.2).mul(3)
    assert (weights.min(), weights.max(), weights.mean(), weights.var()) == pytest.approx((0, 1, 0.5, 1 / 12), abs=0.01)


def test_each_image_of_a_batch_has_its_own_draw_and_chance():
    batch = IMAGE.expand(400, -1, -1, -1)
    result = RandomCCP(p=0.25)(batch)
    changed = (result != batch).flatten(1).any(1)
    assert 70 < changed.sum() < 130
    assert distinct(result[changed]) == changed.sum()


def test_a_clip_has_one_draw():
    clip = RandomCCP(p=1)(tv_tensors.Video(IMAGE.repeat(5, 1, 1, 1)))
    assert (type(clip), distinct(clip), torch.equal(clip[0], IMAGE)) == (tv_tensors.Video, 1, False)
    clips = RandomCCP(p=1)(tv_tensors.Video(IMAGE.repeat(3, 5, 1, 1, 1)))
    assert (distinct(clips), distinct(clips.flatten(0, 1))) == (3, 3)


def test_masks_boxes_and_labels_pass_through():
    target = {
        "mask": tv_tensors.Mask(IMAGE.clone()),
        "boxes": tv_tensors.BoundingBoxes([[0, 0, 2, 2]], format="XYXY", canvas_size=(4, 4)),
        "labels": torch.tensor([1]),
    }
    image, passed = RandomCCP(p=1)(tv_tensors.Image(IMAGE), target)
    assert (type(image), torch.equal(image, IMAGE)) == (tv_tensors.Image, False)
    assert all(passed[key] is target[key] for key in target)


def test_pictures_and_tensors_agree():
    picture = RandomCCP(p=1)(v2.functional.to_pil_image(IMAGE))
    torch.manual_seed(0)
    assert torch.equal(v2.functional.pil_to_tensor(picture), RandomCCP(p=1)(IMAGE))


def test_gray_pictures_always_come_out_in_one_mode():
    gray = Image.new("L", (2, 2), 90)
    assert RandomCCP(p=0)(gray).getpixel((0, 0)) == (90, 90, 90)
    assert RandomCCP(p=1)(gray).mode == "RGB"


class Copies(Dataset):
    def __init__(self, transform):
        self.transform = transform

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return self.transform(IMAGE)


@pytest.mark.filterwarnings("ignore:This DataLoader", "ignore:This process")
@pytest.mark.parametrize("persistent", [False, True])
def test_workers_and_epochs_draw_apart(persistent):
    transform = pickle.loads(pickle.dumps(v2.Compose([RandomCCP(p=1)])))
    loader = DataLoader(Copies(transform), 2, num_workers=2, persistent_workers=persistent)
    assert distinct(torch.cat([*loader, *loader])) == 16


def test_mistakes_are_refused():
    with pytest.raises(InputError, match="probability"):
        RandomCCP(p=50)
    with pytest.raises(InputError, match="before normalizing"):
        v2.Compose([v2.Normalize([0.5] * 3, [0.2] * 3), RandomCCP(p=1)])(IMAGE / 255)
