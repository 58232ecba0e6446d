"""What a lamp does to a picture when the camera expects daylight. Temperatures and tints may be batches."""

import torch
from torch import Tensor

from tintproof.color.spaces import LINEAR_TO_XYZ
from tintproof.conditions import DAYLIGHT, SETTINGS

COOLEST_LAMP, HOTTEST_LAMP = SETTINGS["kelvin"].limits  # Where Krystek's approximation holds.

_D65 = torch.tensor([0.19783, 0.31222]).double()  # sRGB's white, in CIE 1960 (u, v).
_BRADFORD = torch.tensor([[0.8951, 0.2664, -0.1614], [-0.7502, 1.7135, 0.0367], [0.0389, -0.0685, 1.0296]]).double()


def lighting_matrix(kelvin: float | Tensor, tint: float | Tensor) -> Tensor:
    """The Bradford transform, on linear sRGB, from daylight to a lamp of the same luminance."""
    to_cones = _BRADFORD @ LINEAR_TO_XYZ.double()
    gains = (white_point(kelvin, tint) @ _BRADFORD.T) / (_BRADFORD @ white_point(DAYLIGHT, 0))
    return (to_cones.inverse() @ gains.diag_embed() @ to_cones).float()


def lamp_of(gains: Tensor) -> tuple[float, float, float]:
    """The kelvin, tint and stops of the lamp that turns white into this linear RGB, or of the nearest one."""
    x, y, z = LINEAR_TO_XYZ.double() @ gains.double()
    color = torch.stack([4 * x, 6 * y]) / (x + 15 * y + 3 * z)
    color += _black_body(DAYLIGHT) - _D65
    lamps = 1e6 / torch.arange(1e6 / HOTTEST_LAMP, 1e6 / COOLEST_LAMP)
    kelvin = float(lamps[(_black_body(lamps) - color).norm(dim=1).argmin()])
    return kelvin, float((color - _black_body(kelvin)) @ _toward_green(kelvin)), float(y.log2())


def white_point(kelvin: float | Tensor, tint: float | Tensor) -> Tensor:
    """XYZ at Y = 1. `tint` is Duv, the distance from a black body's color: green above 0, magenta below."""
    u, v = (_black_body(kelvin) + _as_double(tint)[..., None] * _toward_green(kelvin)).unbind(-1)
    return torch.stack([1.5 * u / v, torch.ones_like(u), (2 - u / 2 - 5 * v) / v], -1)


def _toward_green(kelvin: float | Tensor) -> Tensor:
    u, v = (_black_body(_as_double(kelvin) + 1) - _black_body(_as_double(kelvin) - 1)).unbind(-1)
    return torch.stack([v, -u], -1) / u.hypot(v)[..., None]


def _black_body(kelvin: float | Tensor) -> Tensor:
    """CIE 1960 (u, v), by Krystek (1985)."""
    powers = _as_double(kelvin)[..., None] ** torch.arange(3)
    above = powers.new_tensor(
        [[0.860117757, 1.54118254e-4, 1.28641212e-7], [0.317398726, 4.22806245e-5, 4.20481691e-8]]
    )
    below = powers.new_tensor([[1, 8.42420235e-4, 7.08145163e-7], [1, -2.89741816e-5, 1.61456053e-7]])
    return (powers @ above.T) / (powers @ below.T)


def _as_double(values: float | Tensor) -> Tensor:
    return torch.as_tensor(values, dtype=torch.float64)
