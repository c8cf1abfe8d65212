"""Formatting training progress, and diagnosing a run's throughput bottleneck."""

from collections import Counter

from simyard.controllers.learning.rollout.episode_statistics import Metrics

PHASES = ("simulate", "act", "transfer", "learn", "wait")
_STRAGGLER_RATIO = 1.5


def format_progress(metrics: Metrics) -> str:
    parts = [f"{metrics['progress']:.0%}", f"{metrics['steps']:,} steps"]
    parts.append(f"{metrics['steps_per_second']:,.0f} steps/s")
    if "return" in metrics:
        parts.append(f"return {metrics['return']:.4g}")
    if "success" in metrics:
        parts.append(f"success {metrics['success']:.0%}")
    if metrics["restarts"]:
        parts.append(f"restarts {metrics['restarts']}")
    return "  ".join(parts)


class PhaseTimings:
    """The mean seconds that an update spends in each phase, since `first_update`."""

    def __init__(self, first_update: int) -> None:
        self._first_update = self._last_update = float(first_update)
        self._total_seconds: Counter[str] = Counter()

    def add_metrics(self, metrics: Metrics) -> None:
        update_count = metrics["updates"] - self._last_update
        self._last_update = metrics["updates"]
        self._total_seconds.update(
            {
                phase: update_count * metrics.get(f"{phase}_seconds", 0)
                for phase in (*PHASES, "slowest")
            }
        )

    def get_mean_seconds(self) -> dict[str, float]:
        return {name: self._get_phase_mean(name) for name in PHASES}

    def find_bottleneck(self, uses_actors: bool, asynchronous: bool) -> tuple[str, str]:
        """Return the bottleneck's name, and advice for the user."""
        simulate, act, transfer, learn, wait = self.get_mean_seconds().values()
        rollout_seconds = simulate + act
        # Learning is the bottleneck if it exceeds the rollouts, or fills two thirds of the time.
        if learn > wait and learn > min(rollout_seconds + transfer, 2 * wait):
            return "learn", (
                "More workers will not help. Make the updates cheaper (algo.epochs, algo.minibatch "
                "or algo.update_ratio), or for a large network add --learners or a GPU."
            )
        if transfer > rollout_seconds:
            return (
                "transfer",
                "Send larger fragments: raise algo.horizon or --envs, or use fewer --workers.",
            )
        if (
            self._get_phase_mean("slowest") > _STRAGGLER_RATIO * rollout_seconds
            and not asynchronous
        ):
            return "straggler", (
                "All wait for the slowest rollout worker. Use --async (PPO), or give each a "
                "whole CPU."
            )
        advice = "Add --workers, with more CPUs and --envs" if uses_actors else "Use --workers"
        if act > simulate:
            return "act", f"{advice}. Larger batches (--envs) or a smaller algo.hidden act faster."
        return "simulate", f"{advice}, or make the simulator's step cheaper."

    def _get_phase_mean(self, name: str) -> float:
        return self._total_seconds[name] / max(self._last_update - self._first_update, 1)
