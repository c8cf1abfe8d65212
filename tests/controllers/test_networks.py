"""The image encoder and the recurrent cell, against independent implementations."""

import jax
import numpy as np
import pytest
from gymnasium import spaces
from scipy.special import expit

from simyard.controllers.learning.common.input_encoder import map_in_chunks
from simyard.controllers.policies.architecture import ImageInputs
from simyard.controllers.policies.encoders import extract_patches
from simyard.controllers.policies.image_spec import ConvLayer, ImageSpec
from simyard.controllers.policies.observation_spec import ObservationSpec
from simyard.controllers.policies.recurrent import GruCell
from simyard.sims.common.errors import InputError
from simyard.sims.common.fields import ObservationLayout


def make_image_space(*shape):
    return spaces.Box(0, 255, shape, np.uint8)


@pytest.mark.parametrize("layer", [ConvLayer(3, 1, 5), ConvLayer(4, 4, 5), ConvLayer(2, 2, 5)])
def test_patch_product_equals_convolution(layer):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((2, 9, 14, 3), np.float32)
    kernel = rng.standard_normal((layer.kernel, layer.kernel, 3, 5), np.float32)
    expected = jax.lax.conv_general_dilated(
        x,
        kernel,
        window_strides=(layer.stride,) * 2,
        padding=[(0, -side % layer.stride) for side in (9, 14)],
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
    )
    actual = extract_patches(np, x, layer) @ kernel.reshape(-1, 5)
    np.testing.assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.parametrize(
    ("shape", "to_channels_last"),
    [
        ((24, 30, 3), lambda x: x),
        ((3, 24, 30), lambda x: np.dstack(x)),
        ((24, 30), lambda x: x[..., None]),
        ((4, 24, 24), lambda x: np.dstack(x)),
        ((2, 24, 30, 3), lambda x: np.dstack(x)),
        ((2, 3, 24, 30), lambda x: np.dstack([*x[0], *x[1]])),
    ],
)
def test_layouts_become_scaled_channels_last(shape, to_channels_last):
    space = make_image_space(*shape)
    space.seed(0)
    pixels = space.sample()
    actual = ImageSpec.from_space(space).convert_pixels(np, pixels[None])
    assert actual.dtype == np.float32
    np.testing.assert_allclose(actual[0], to_channels_last(pixels) / 255, rtol=1e-6)


@pytest.mark.parametrize(
    ("space", "expected_shape"),
    [
        (spaces.Box(0, 1, (10, 10, 4), bool), (10, 10, 4)),
        (spaces.Box(0, 1, (10, 10, 10), bool), (10, 10, 10)),
        (spaces.MultiBinary((6, 7, 2)), (6, 7, 2)),
        (make_image_space(7, 7, 3), (7, 7, 3)),
        (spaces.Box(0, np.inf, (1, 32, 32)), (32, 32, 1)),
        (spaces.Box(0, 1, (32, 32)), (32, 32, 1)),
        (spaces.Box(-np.inf, np.inf, (32, 32)), None),
        (spaces.Box(-np.inf, np.inf, (4, 5, 7)), None),
        (spaces.Box(0, 1e6, (3, 50, 11)), None),
        (spaces.Box(0, 1, (49, 70), np.int8), None),
        (spaces.Box(0, 1, (30, 20)), None),
        (spaces.Box(0, 1, (4, 17)), None),
        (spaces.Box(0, 1, (3, 3, 2)), None),
        (make_image_space(128), None),
    ],
)
def test_images_are_recognized(space, expected_shape):
    image = ImageSpec.from_space(space)
    assert (image and image.shape) == expected_shape


def test_small_codes_in_a_uint8_grid_stay_distinct():
    codes = np.arange(147, dtype=np.uint8).reshape(1, 7, 7, 3) % 11
    converted = ImageSpec.from_space(make_image_space(7, 7, 3)).convert_pixels(np, codes)
    assert np.diff(np.unique(converted)).min() > 0.05


def test_feature_limit_applies_only_to_flattened_images():
    spec = ObservationSpec.from_space(make_image_space(210, 160, 3))
    assert spec.select_encoder(True).size == 0
    with pytest.raises(InputError, match="100,800 features"):
        spec.select_encoder(False)
    with pytest.raises(InputError, match="Resize"):
        ObservationSpec.from_space(make_image_space(600, 600, 3))


def test_masked_fields_keep_their_columns_beside_an_image():
    space = spaces.Dict(camera=make_image_space(8, 8, 3), observation=spaces.Box(-1, 1, (5,)))
    spec = ObservationSpec.from_space(space).mask_fields(
        ObservationLayout({"position": 2, "secret": 3}), ["secret"], 1
    )
    assert spec.select_encoder(True).actor_mask.tolist() == [1, 1, 0, 0, 0]


def test_chunks_cover_every_row_in_order():
    x = ImageInputs(np.arange(11.0)[:, None], (np.arange(11, dtype=np.uint8) * 2,))
    actual = map_in_chunks(lambda chunk: chunk.features[:, 0] + chunk.images[0], x, chunk_size=4)
    assert actual.tolist() == list(range(0, 33, 3))


def test_gru_step_follows_its_equations():
    rng = np.random.default_rng(0)
    cell = GruCell(*(rng.normal(size=shape) for shape in [(3, 12), (2, 12), (4, 12), (12,)]))
    x, action, hidden = (rng.normal(size=size) for size in (3, 2, 4))
    inputs = np.split(x @ cell.input_weight + action @ cell.action_weight + cell.bias, 3)
    recurrent = np.split(hidden @ cell.hidden_weight, 3)
    reset = expit(inputs[0] + recurrent[0])
    update = expit(inputs[1] + recurrent[1])
    expected = (1 - update) * np.tanh(inputs[2] + reset * recurrent[2]) + update * hidden
    np.testing.assert_allclose(cell.step(np, cell.project(np, x, action), hidden), expected)
