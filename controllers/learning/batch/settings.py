"""The settings of fitted Q-iteration and LSPI."""

from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from simyard.controllers.learning.common.in_process_settings import (
    APPROXIMATOR_KEYS,
    InProcessSettings,
)
from simyard.controllers.linear.settings import (
    ApproximatorName,
    ApproximatorSettings,
)
from simyard.controllers.policies.network import MlpSpec
from simyard.controllers.policies.policy import PolicySpec
from simyard.sims.common.errors import InputError
from simyard.sims.mdp.model_provider import ModelProvider

_DIRECT_FITTERS = "least-squares", "average"


class BatchSettings(ApproximatorSettings, InProcessSettings):
    network_keys: ClassVar[tuple[str, ...]] = APPROXIMATOR_KEYS
    default_continuous_approximator = "fuzzy"

    samples: Literal["model", "episodes"] | None = None
    """model samples states uniformly, episodes collects ten rounds. Default: model, if any."""
    epsilon: float = Field(0.3, ge=0, le=1)
    """Probability of a random action in those episodes. The first round is fully random."""
    iterations: int | None = Field(None, ge=1)
    """Maximum iterations on each batch of samples. Default: 10 / (1 - gamma), or 3 / (1 - gamma)
    for iterative fitters."""
    tolerance: float = Field(1e-3, gt=0)
    """Iteration stops when the estimated remaining change is this fraction of the largest value."""
    ridge: float = Field(1e-4, gt=0)
    """L2 penalty on the weights of a direct solution, or in fitted-q on their change."""

    @property
    def effective_horizon(self) -> float:
        return 1 / (1 - self.gamma or 1e-3)

    @property
    def max_iterations(self) -> int:
        return self.iterations or round(10 * self.effective_horizon)

    def get_model_defaults(self, model_provider: ModelProvider) -> dict[str, Any]:
        model = model_provider.get_equivalent_finite_model() or model_provider.get_or_none(
            model_provider.get_dynamics
        )
        return {"samples": self.samples or ("model" if model else "episodes")}

    def get_default_steps(self, action_dim: int, is_compiled: bool = False) -> int:
        return 100_000


class LSPISettings(BatchSettings):
    residual: float = Field(0.0, ge=0, le=1)
    """From LSTD at 0 to Bellman residual minimization at 1, which is more stable but smooths the
    values. Default for more than two continuous observations: 0.3."""
    iterations: int = Field(30, ge=1)
    """Maximum iterations on each batch of samples."""

    def get_task_defaults(self, policy_spec: PolicySpec, num_envs: int) -> dict[str, Any]:
        defaults = super().get_task_defaults(policy_spec, num_envs)
        # Tile coding is more stable, but in higher dimensions too large for a direct solution.
        if defaults and policy_spec.observations.size <= 2:
            defaults |= {"approximator": "tiles", "tilings": 4, "cells": 12}
        elif defaults:
            defaults["residual"] = 0.3
        return defaults


class FittedQSettings(BatchSettings):
    network_keys = (*APPROXIMATOR_KEYS, "hidden")

    approximator: ApproximatorName | Literal["network"] = "table"  # type: ignore[assignment]
    """As for q-learning, or network. Default for continuous observations: fuzzy."""
    hidden: tuple[Annotated[int, Field(ge=1, le=1024)], ...] = Field((32, 32), max_length=8)
    """Widths of a network's tanh layers. Default for newton and levenberg-marquardt: [10, 10]."""
    fitter: Literal[
        "least-squares",
        "average",
        "gradient-descent",
        "conjugate-gradient",
        "newton",
        "quasi-newton",
        "levenberg-marquardt",
    ] = "least-squares"
    """least-squares, average (the default for episodes), gradient-descent, conjugate-gradient,
    newton, quasi-newton (the default for a network) or levenberg-marquardt."""
    fit_steps: int = Field(60, ge=1)
    """Optimizer steps in each iteration. Default for newton and levenberg-marquardt: 4, and
    otherwise for a network: 180."""

    def adapt_policy_spec(self, policy_spec: PolicySpec) -> PolicySpec:
        policy_spec = super().adapt_policy_spec(policy_spec)
        if self.approximator == "network":
            return replace(policy_spec, policy_type="neural", network=self.get_network_spec())
        return policy_spec

    def get_network_spec(self) -> MlpSpec:
        return MlpSpec(self.hidden)

    def get_task_defaults(self, policy_spec: PolicySpec, num_envs: int) -> dict[str, Any]:
        defaults = super().get_task_defaults(policy_spec, num_envs)
        if self.approximator == "network":
            if self.fitter in _DIRECT_FITTERS and "fitter" in self.model_fields_set:
                raise InputError(f"A network is not linear, so {self.fitter} cannot fit it.")
            # Fewer steps leave errors larger than the action gaps near the goal.
            defaults |= {"fitter": "quasi-newton", "fit_steps": 180}
        if self.approximator == "polynomial" and self.fitter == "average":
            raise InputError("algo.fitter=average needs nonnegative features, not a polynomial's.")
        if self.fitter in ("newton", "levenberg-marquardt"):  # Few but expensive steps
            defaults |= {"fit_steps": 4, "hidden": (10, 10)}
        return defaults

    def get_default_steps(self, action_dim: int, is_compiled: bool = False) -> int:
        if self.fitter == "levenberg-marquardt":
            return 2000
        return 5000 if self._uses_iterative_fitter else super().get_default_steps(action_dim)

    def get_model_defaults(self, model_provider: ModelProvider) -> dict[str, Any]:
        # Episodes cover the state space nonuniformly, so least squares tends to diverge.
        defaults = super().get_model_defaults(model_provider)
        is_averageable = self.approximator not in ("network", "polynomial")
        uses_averaging = defaults["samples"] == "episodes" and is_averageable
        return defaults | ({"fitter": "average"} if uses_averaging else {})

    @property
    def max_iterations(self) -> int:
        return self.iterations or round(
            (3 if self._uses_iterative_fitter else 10) * self.effective_horizon
        )

    @property
    def _uses_iterative_fitter(self) -> bool:
        return self.approximator == "network" or self.fitter not in _DIRECT_FITTERS
