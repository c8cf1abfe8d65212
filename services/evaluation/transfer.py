"""Scoring a trained policy in a task's other simulator, to expose overfitting to the first."""

import copy
import logging
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any, cast, get_args

from simyard.controllers.evaluation.episodes import EpisodeMetrics
from simyard.services.evaluation.evaluator import EvaluationResult, summarize_scores
from simyard.services.tasks.instance import TaskInstance
from simyard.sims.common.errors import InputError
from simyard.sims.vector.env_batch import EnvBatch

_logger = logging.getLogger(__name__)


def make_transfer_task(instance: TaskInstance) -> TaskInstance | None:
    """Return the task with the other value of its `transfer_setting`, if it has one that runs."""
    key = instance.spec and instance.spec.transfer_setting
    if not (key and instance.model):
        return None
    settings = instance.model.settings
    choices = get_args(type(settings).model_fields[key].annotation)
    value = next(choice for choice in choices if choice != instance.settings[key])
    # A copy of the model, since the robot's or the controller's files may have changed on disk.
    model = copy.copy(instance.model)
    model.settings = settings.model_copy(update={key: value})
    factory = cast("partial[Any]", instance.source.make_envs)
    arguments = (model if argument is instance.model else argument for argument in factory.args)
    source = replace(instance.source, make_envs=partial(factory.func, *arguments))
    try:
        with closing(EnvBatch(source, 1)):
            pass
    except InputError as error:
        _logger.info(f"The policy is not scored with task.{key}={value}. {error}")
        return None
    return replace(instance, settings={**instance.settings, key: value}, source=source, model=model)


def summarize_transfer(scores: EpisodeMetrics, transfer_task: TaskInstance) -> EvaluationResult:
    """Return the evaluation, with the value of the `transfer_setting` among its `settings`."""
    assert transfer_task.spec
    key = transfer_task.spec.transfer_setting
    result = summarize_scores(scores, transfer_task)
    result["settings"] = transfer_task.reported_settings | {key: transfer_task.settings[key]}
    return result
