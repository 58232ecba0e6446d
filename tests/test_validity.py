import pytest
import torch
from PIL import Image
from toys import COLORS, PLAIN, ChannelMeans, write_color_folders

from tintproof import audit, gate, load_model


class Wrapped(ChannelMeans):
    def __init__(self, change):
        super().__init__()
        self.change = change

    def forward(self, images):
        return self.change(super().forward(images))


def findings(change, data, **options):
    report = audit(load_model(Wrapped(change), preprocessing=PLAIN, classes=COLORS), data, **options)
    assert all(finding.remedy for finding in report.findings)
    return [finding.code for finding in report.findings]


@pytest.mark.parametrize(
    ("change", "options", "expected"),
    [
        (lambda logits: logits, {"suite": "standard", "expect_accuracy": "99%"}, []),
        (lambda logits: logits, {"attacks": "bgr", "expect_accuracy": 0.7}, ["unexpected-accuracy"]),
        (lambda logits: logits * 0, {"attacks": "bgr"}, ["near-chance"]),
        (lambda logits: logits.flip(1), {"attacks": "bgr"}, ["near-chance", "better-in-bgr"]),
        (lambda logits: logits + torch.rand_like(logits) / 10, {"attacks": "bgr"}, ["unsteady-outputs"]),
        (
            lambda logits: logits / logits.std(1, keepdim=True) - 1 / logits.std(1, keepdim=True),
            {"attacks": "grayscale"},
            ["nan-outputs"],
        ),
        (lambda logits: (logits * 1000).round(), {"attacks": "mix-search"}, ["zero-gradients"]),
        (lambda logits: 2 * logits.detach() - logits, {"attacks": "mix-search"}, ["misleading-gradients"]),
    ],
)
def test_findings(tmp_path, change, options, expected):
    assert findings(change, write_color_folders(tmp_path, 30), **options) == expected


def test_gray_data(tmp_path):
    Image.new("L", (8, 8), 100).save(tmp_path / "a.jpg")
    assert findings(lambda logits: logits, tmp_path, attacks="bgr") == ["mostly-gray"]


def test_a_model_that_only_gives_nan_gets_a_page_and_fails_the_gate(colors, tmp_path):
    model = load_model(Wrapped(lambda logits: logits * torch.nan), preprocessing=PLAIN, classes=COLORS)
    for data in (colors, colors / "red"):
        report = audit(model, data, tmp_path / "run", overwrite=True)
        assert "NaN" in (tmp_path / "run/report.html").read_text("utf-8")
        assert gate(report, max_flip_rate="49%").outcome == "failed"
