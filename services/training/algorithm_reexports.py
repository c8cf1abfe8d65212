"""The base classes of a user's algorithm. Separate from the other exports, since it loads JAX."""

from simyard.controllers.learning.plugins.base import CustomAlgorithm as CustomAlgorithm
from simyard.controllers.learning.plugins.base import OffPolicyAlgorithm as OffPolicyAlgorithm
from simyard.controllers.learning.plugins.base import OnPolicyAlgorithm as OnPolicyAlgorithm
from simyard.controllers.learning.plugins.base import RolloutBatch as RolloutBatch
from simyard.controllers.learning.plugins.settings import (
    OffPolicyAlgorithmSettings as OffPolicyAlgorithmSettings,
)
from simyard.controllers.learning.plugins.settings import (
    OnPolicyAlgorithmSettings as OnPolicyAlgorithmSettings,
)
