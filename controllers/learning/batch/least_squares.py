"""Least-squares fitting of a differentiable function with SciPy's and Optax's optimizers."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from scipy import optimize

from simyard.controllers.learning.batch.settings import FittedQSettings
from simyard.controllers.learning.common import backend
from simyard.sims.common.arrays import Array
from simyard.sims.common.errors import InputError

_SCIPY_METHODS = {"conjugate-gradient": "CG", "newton": "trust-ncg", "quasi-newton": "L-BFGS-B"}
_MAX_JACOBIAN_ENTRIES = 2 * 10**7


class LeastSquaresFitter:
    """Fits `predict(weights, data)`, which maps a flat weight vector to one output per sample."""

    def __init__(
        self, method: str, steps: int, predict: Callable[[Any, Any], Any], data: Any
    ) -> None:
        backend.select_device()
        self._method = method
        self._steps = steps
        self._data = data

        def compute_residuals(weights: Any, data: Any, targets: Any) -> Any:
            return predict(weights, data) - targets

        def compute_loss(*arguments: Any) -> Any:
            return jnp.mean(compute_residuals(*arguments) ** 2)

        def compute_hvp(weights: Any, direction: Any, *loss_arguments: Any) -> Any:
            return jax.jvp(
                lambda w: jax.grad(compute_loss)(w, *loss_arguments), (weights,), (direction,)
            )[1]

        def run_gradient_descent(weights: Any, *loss_arguments: Any) -> Any:
            line_search = optax.scale_by_backtracking_linesearch(30, max_learning_rate=1e9)
            optimizer = optax.chain(optax.sgd(1.0), line_search)

            def sgd_step(_: Any, carry: Any) -> Any:
                w, optimizer_state = carry
                value, gradient = jax.value_and_grad(compute_loss)(w, *loss_arguments)
                line_search_arguments = {
                    "value": value,
                    "grad": gradient,
                    "value_fn": lambda w: compute_loss(w, *loss_arguments),
                }
                updates, optimizer_state = optimizer.update(
                    gradient, optimizer_state, w, **line_search_arguments
                )
                return w + updates, optimizer_state

            return jax.lax.fori_loop(0, steps, sgd_step, (weights, optimizer.init(weights)))[0]

        def compute_jacobian(weights: Any, data: Any, _: Any) -> Any:
            def predict_row(w: Any, row: Any) -> Any:
                return predict(w, jax.tree.map(lambda column: column[None], row))[0]

            return jax.vmap(jax.grad(predict_row), (None, 0))(weights, data)

        self._residuals = jax.jit(compute_residuals)
        self._loss_and_gradient = jax.jit(jax.value_and_grad(compute_loss))
        self._hessian_vector_product, self._gradient_descent, self._jacobian = map(
            jax.jit, (compute_hvp, run_gradient_descent, compute_jacobian)
        )

    @classmethod
    def from_sparse_features(cls, settings: FittedQSettings, features: Any) -> LeastSquaresFitter:
        """Return a fitter of the linear model with sparse `features`, [samples, weights]."""
        counts = np.diff(features.indptr)
        is_nonzero = np.arange(counts.max()) < counts[:, None]
        indices = np.zeros(is_nonzero.shape, np.int32)
        activations = np.zeros(is_nonzero.shape)
        indices[is_nonzero] = features.indices
        activations[is_nonzero] = features.data

        def predict(weights: Any, data: Any) -> Any:
            return (weights[data[0]] * data[1]).sum(axis=1)

        return cls(settings.fitter, settings.fit_steps, predict, (indices, activations))

    def __call__(self, weights: Array, targets: Array) -> Array:
        """Return the weights after a limited number of optimizer steps from `weights`."""
        # The optimizers' convergence tests assume double precision.
        with jax.enable_x64():
            return self._minimize_loss(weights, jax.tree.map(jnp.asarray, (self._data, targets)))

    def _minimize_loss(self, weights: Array, loss_arguments: Any) -> Array:
        def bind_arguments(function: Callable[..., Any]) -> Callable[..., Any]:
            def call_with_numpy(*arrays: Array) -> Any:
                result = function(*arrays, *loss_arguments)
                return jax.tree.map(lambda leaf: np.asarray(leaf, float), result)

            return call_with_numpy

        if self._method == "gradient-descent":
            return np.asarray(bind_arguments(self._gradient_descent)(weights))
        if self._method == "levenberg-marquardt":
            targets = loss_arguments[1]
            if not len(weights) <= len(targets) <= _MAX_JACOBIAN_ENTRIES / len(weights):
                raise InputError(
                    f"levenberg-marquardt needs more samples than weights, and their product under "
                    f"{_MAX_JACOBIAN_ENTRIES:,}. Got {len(targets):,} samples and {len(weights):,} "
                    "weights: change --steps, algo.hidden or algo.cells."
                )
            # MINPACK's default initial step bound is 100 times the norm of the weights.
            options = {"maxfev": self._steps + 1, "factor": 0.1, "diag": np.ones(len(weights))}
            compute_residuals = bind_arguments(self._residuals)
            compute_jacobian = bind_arguments(self._jacobian)
            fit = optimize.leastsq(
                compute_residuals, weights, (), compute_jacobian, True, **options
            )
            return np.asarray(fit[0])
        result = optimize.minimize(
            bind_arguments(self._loss_and_gradient),
            weights,
            method=_SCIPY_METHODS[self._method],
            jac=True,
            hessp=bind_arguments(self._hessian_vector_product)
            if self._method == "newton"
            else None,
            tol=1e-9,
            options={"maxiter": self._steps},
        )
        return np.asarray(result.x)
