"""The error for a simulation that became numerically unstable."""


class DivergenceError(ArithmeticError):
    """Simulation `index` of a world's batch diverged. `EnvBatch` reports its index in the run."""

    def __init__(self, index: int, reason: str) -> None:
        super().__init__(index, reason)
        self.index = index
        self.reason = reason

    def __str__(self) -> str:
        return f"Simulation {self.index} diverged: {self.reason}"
