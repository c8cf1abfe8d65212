"""The keypoints encoder, on pictures whose moments are known."""

import numpy as np
import pytest
from gymnasium.spaces import Box

from simyard.controllers.learning.common.backend import XP
from simyard.controllers.policies.image_spec import ImageSpec
from simyard.controllers.policies.keypoints import KeypointNetwork
from simyard.sims.common.errors import InputError


def encode_stack(frames, xp=np):
    """Return [frames, 6 values, blue and red]."""
    image = ImageSpec.from_space(Box(0, 255, frames.shape, np.uint8))
    network = KeypointNetwork(0, [image], 2)
    weights = network.init_weights(np.random.default_rng(0))
    weights = {key: array.astype(np.float32) for key, array in weights.items()}
    outputs = network.apply(xp, weights, None, [network.convert_pixels(xp, image, frames[None])])
    return np.asarray(outputs).reshape(-1, 6, 2)


@pytest.mark.parametrize("layout", ["frames", "channels_first", "channel_groups"])
def test_keypoints_locate_colors_and_motion(layout):
    frames = np.full((2, 21, 41, 3), 128, np.uint8)
    frames[0, 15, 30:32] = 255, 0, 0  # 10.5 pixels right of the center, and 5 below it
    frames[1, 15, 20:22] = 255, 0, 0
    stacks = {
        "frames": frames,
        "channels_first": frames.transpose(0, 3, 1, 2),
        "channel_groups": np.concatenate(frames, axis=2),
    }
    first, motion = encode_stack(stacks[layout])
    assert first[:3, 1] == pytest.approx([1.05, 0.5, 1], abs=1e-3)
    assert first[4, 1] > 0  # It is wider than tall.
    assert first[:3, 0] == pytest.approx([0, 0, 0])  # Nothing is blue.
    assert motion[:3, 1] == pytest.approx([-2, 0, 0], abs=1e-3)


def test_learner_and_actor_agree():
    frames = np.random.default_rng(0).integers(256, size=(2, 24, 32, 3), dtype=np.uint8)
    np.testing.assert_allclose(encode_stack(frames, XP), encode_stack(frames), atol=1e-4)


def test_grayscale_images_are_rejected():
    with pytest.raises(InputError, match="needs RGB images"):
        encode_stack(np.zeros((2, 24, 32, 1), np.uint8))
