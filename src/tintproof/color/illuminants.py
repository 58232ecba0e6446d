"""What a lamp does to a picture when the camera expects daylight."""

import torch
from torch import Tensor

from tintproof.color.spaces import LINEAR_TO_XYZ

DAYLIGHT = 6500.0
COOLEST_LAMP, HOTTEST_LAMP = 1000.0, 15000.0  # Where Krystek's approximation holds.

_D65 = torch.tensor([0.19783, 0.31222]).double()  # sRGB's white, in CIE 1960 (u, v).
_BRADFORD = torch.tensor([[0.8951, 0.2664, -0.1614], [-0.7502, 1.7135, 0.0367], [0.0389, -0.0685, 1.0296]]).double()


def lighting_matrix(kelvin: float, tint: float) -> Tensor:
    """The Bradford transform, on linear sRGB, from daylight to a lamp of the same luminance."""
    to_cones = _BRADFORD @ LINEAR_TO_XYZ.double()
    gains = (_BRADFORD @ white_point(kelvin, tint)) / (_BRADFORD @ white_point(DAYLIGHT, 0))
    return (to_cones.inverse() @ gains.diag() @ to_cones).float()


def lamp_of(gains: Tensor) -> tuple[float, float, float]:
    """The kelvin, tint and stops of the lamp that turns white into this linear RGB, or of the nearest one."""
    x, y, z = LINEAR_TO_XYZ.double() @ gains.double()
    color = torch.stack([4 * x, 6 * y]) / (x + 15 * y + 3 * z)
    color += _black_body(DAYLIGHT) - _D65
    lamps = (1e6 / torch.arange(1e6 / HOTTEST_LAMP, 1e6 / COOLEST_LAMP)).tolist()
    kelvin = min(lamps, key=lambda each: float((_black_body(each) - color).norm()))
    return kelvin, float((color - _black_body(kelvin)) @ _toward_green(kelvin)), float(y.log2())


def white_point(kelvin: float, tint: float) -> Tensor:
    """XYZ at Y = 1. `tint` is Duv, the distance from a black body's color: green above 0, magenta below."""
    u, v = _black_body(kelvin) + tint * _toward_green(kelvin)
    return torch.stack([1.5 * u / v, torch.ones_like(u), (2 - u / 2 - 5 * v) / v])


def _toward_green(kelvin: float) -> Tensor:
    along = _black_body(kelvin + 1) - _black_body(kelvin - 1)
    direction: Tensor = torch.stack([along[1], -along[0]]) / along.norm()
    return direction


def _black_body(kelvin: float) -> Tensor:
    """CIE 1960 (u, v), by Krystek (1985)."""
    powers = torch.tensor([1, kelvin, kelvin**2], dtype=torch.float64)
    above = powers.new_tensor(
        [[0.860117757, 1.54118254e-4, 1.28641212e-7], [0.317398726, 4.22806245e-5, 4.20481691e-8]]
    )
    below = powers.new_tensor([[1, 8.42420235e-4, 7.08145163e-7], [1, -2.89741816e-5, 1.61456053e-7]])
    return (above @ powers) / (below @ powers)
