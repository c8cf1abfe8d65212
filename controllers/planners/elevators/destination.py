"""Destination control: assign each new passenger to the car that adds the least journey time."""

import math
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np

from simyard.controllers.agent import Planner, TaskContext
from simyard.sims.common.arrays import Array
from simyard.sims.common.errors import IncompatibleTaskError
from simyard.sims.elevators.model import ElevatorModel
from simyard.sims.elevators.observations.full import (
    DESTINATION_KEYS,
    CarColumn,
    DestinationObservation,
)
from simyard.sims.elevators.simulation.state import CarPhase
from simyard.sims.jit.kernels import jit_cached

_WAITING, _RIDING, _DELIVERED = range(3)
_UNLISTED_PENALTY_SECONDS = 1000.0  # Cost of each assigned passenger that the observation truncates


class DestinationDispatcher(Planner[ElevatorModel]):
    reads = ("cars", *DESTINATION_KEYS)
    wait_weight: ClassVar[float] = 3.0
    """The cost of a second of waiting, relative to a second of riding."""

    @classmethod
    def task_settings(cls, overrides: Mapping[str, Any]) -> Mapping[str, Any]:
        return {"rules": "destination", **overrides}

    def __init__(self, context: TaskContext) -> None:
        super().__init__(context)
        if self.model.settings.rules != "destination":
            raise IncompatibleTaskError(
                "destination assigns passengers, which needs task.rules=destination."
            )

    def act(self, observations: Any) -> Array:
        observation = DestinationObservation.from_dict(observations)
        return _select_cars(
            self.model.buildings, observations["cars"], observation, self.wait_weight
        )


@jit_cached
def _select_cars(
    buildings: Array, cars: Array, observation: DestinationObservation, wait_weight: float
) -> Array:
    building = buildings[0]
    request, rider_counts, assigned_counts, assigned_trips = observation
    selected_cars = np.zeros(len(cars), np.int64)
    max_passengers = building.capacity + assigned_trips.shape[2] + 1
    origins = np.empty(max_passengers, np.int64)
    destinations = np.empty(max_passengers, np.int64)
    statuses = np.empty(max_passengers, np.int64)
    for env_index in range(len(cars)):
        min_added_cost = math.inf
        for car_index in range(building.num_cars):
            rider_count = 0
            for floor in range(building.num_floors):
                for _ in range(rider_counts[env_index, car_index, floor]):
                    destinations[rider_count] = floor
                    rider_count += 1
            listed_count = min(int(assigned_counts[env_index, car_index]), assigned_trips.shape[2])
            passenger_count = rider_count + listed_count
            origins[rider_count:passenger_count], destinations[rider_count:passenger_count] = (
                assigned_trips[env_index, car_index, :listed_count].T
            )
            origins[passenger_count], destinations[passenger_count] = request[env_index]
            added_cost = _UNLISTED_PENALTY_SECONDS * (
                assigned_counts[env_index, car_index] - listed_count
            )
            for size, sign in ((passenger_count + 1, 1), (passenger_count, -1)):
                statuses[:rider_count] = _RIDING
                statuses[rider_count:size] = _WAITING
                passengers = origins[:size], destinations[:size], statuses[:size]
                added_cost += sign * _compute_journey_cost(
                    building, cars[env_index, car_index], passengers, wait_weight
                )
            if added_cost < min_added_cost:
                selected_cars[env_index] = car_index
                min_added_cost = added_cost
    return selected_cars


@jit_cached
def _compute_journey_cost(
    building: Any, car: Array, passengers: tuple[Array, Array, Array], wait_weight: float
) -> float:
    """Return the weighted sum of the journey times of `passengers` under collective control."""
    origins, destinations, statuses = passengers
    floor = int(car[CarColumn.FLOOR.value])
    last_stop = int(car[CarColumn.ORIGIN.value])
    phase = int(car[CarColumn.PHASE.value])
    heading = int(car[CarColumn.HEADING.value])
    boarding_direction = int(car[CarColumn.BOARDING_DIRECTION.value])
    load = int(car[CarColumn.LOAD.value])
    remaining_count = len(statuses)
    cost = 0.0
    time = -car[CarColumn.PHASE_SECONDS.value]
    are_doors_open = phase == CarPhase.DOORS_OPEN
    if phase == CarPhase.STOPPING:
        time += building.flight_times[last_stop, floor]
    if phase != CarPhase.MOVING:
        last_stop = floor
        heading = boarding_direction or heading
        time = max(time + building.door_open_seconds * are_doors_open, 0.0)
    while remaining_count:
        has_alighting = has_boarding = has_call_ahead = False
        for passenger_index in range(len(statuses)):
            if statuses[passenger_index] == _RIDING:
                has_alighting |= destinations[passenger_index] == floor
                has_call_ahead |= destinations[passenger_index] != floor
            elif statuses[passenger_index] == _WAITING:
                has_boarding |= (
                    origins[passenger_index] == floor
                    and (destinations[passenger_index] - floor) * heading > 0
                )
                has_call_ahead |= (origins[passenger_index] - floor) * heading > 0
        if has_alighting or (has_boarding and load < building.capacity):
            time += building.flight_times[last_stop, floor] + building.door_open_seconds * (
                not are_doors_open
            )
            last_stop = floor
            are_doors_open = True
            for status in (_RIDING, _WAITING):
                for passenger_index in range(len(statuses)):
                    if statuses[passenger_index] != status:
                        continue
                    if status == _RIDING and destinations[passenger_index] == floor:
                        time += building.transfer_seconds
                        statuses[passenger_index] = _DELIVERED
                        cost = cost + time
                        load = load - 1
                        remaining_count = remaining_count - 1
                    elif (
                        status == _WAITING
                        and origins[passenger_index] == floor
                        and (destinations[passenger_index] - floor) * heading > 0
                        and load < building.capacity
                    ):
                        statuses[passenger_index] = _RIDING
                        load = load + 1
                        cost += (wait_weight - 1) * time
                        time += building.transfer_seconds
        if load or has_call_ahead:
            time += building.door_close_seconds * are_doors_open
            floor = floor + heading
            are_doors_open = False
        else:
            time += building.flight_times[last_stop, floor] + building.reversal_seconds
            last_stop = floor
            heading = -heading
    return cost
