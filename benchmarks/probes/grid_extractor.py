"""The layers of simyard's encoder for grids, as a feature extractor of Stable-Baselines3."""

from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn


class GridExtractor(BaseFeaturesExtractor):
    def __init__(self, observation_space):
        super().__init__(observation_space, features_dim=128)
        height, width, channels = observation_space.shape
        self.layers = nn.Sequential(
            nn.Conv2d(channels, 16, 3),
            nn.ReLU(),
            nn.Flatten(),
            nn.Linear(16 * (height - 2) * (width - 2), self.features_dim),
            nn.RMSNorm(self.features_dim, eps=1e-5, elementwise_affine=False),
            nn.ReLU(),
        )

    def forward(self, observations):
        return self.layers(observations.permute(0, 3, 1, 2))
