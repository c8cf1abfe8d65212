"""Static data of a building: its dimensions, flight times and traffic model."""

import math

import numpy as np

from simyard.sims.common.arrays import Array
from simyard.sims.common.errors import InputError
from simyard.sims.elevators.passenger_lists.loader import load_trips
from simyard.sims.elevators.settings import ElevatorSettings
from simyard.sims.elevators.simulation.drive import Drive
from simyard.sims.elevators.simulation.state import BUILDING, CostType, RuleSet
from simyard.sims.elevators.simulation.traffic import ListedTraffic, PoissonTraffic, Traffic
from simyard.sims.world import Model

_RULE_SETS = {"paper": RuleSet.PAPER, "free": RuleSet.FREE, "destination": RuleSet.DESTINATION}
_COST_TYPES = {
    "squared_wait": CostType.SQUARED_WAIT,
    "wait": CostType.WAIT,
    "system_time": CostType.SYSTEM_TIME,
}


class ElevatorModel(Model[ElevatorSettings]):
    def __init__(self, settings: ElevatorSettings) -> None:
        super().__init__(settings)
        num_floors = settings.floors
        self.heights = _get_floor_values(settings, "floor_height").cumsum()
        population = _get_floor_values(settings, "population")
        if not population.sum():
            raise InputError("task.population is 0 on every floor, so there are no passengers.")
        self.gamma = math.exp(-settings.discount)
        self.drive = Drive(settings.speed, settings.acceleration, settings.jerk or math.inf)
        self.traffic: Traffic
        if settings.passengers:
            trips = load_trips(settings.passengers, num_floors)
            self.traffic = ListedTraffic(trips, num_floors)
            self.files["passengers"] = trips
        else:
            self.traffic = PoissonTraffic(settings, population)
        if settings.clip and settings.clip[0] >= settings.clip[1]:
            raise InputError(f"task.clip is {list(settings.clip)}, so it ends before it starts.")

        self.buildings = np.zeros(1, BUILDING)
        """A one-element array of the `BUILDING` record, which compiled code reads."""
        building = self.buildings[0]
        building["num_floors"] = num_floors
        building["num_cars"] = settings.cars
        building["capacity"] = settings.capacity
        building["discount_rate"] = settings.discount
        building["call_timeout"] = settings.patience
        building["door_open_seconds"] = settings.door_open
        building["door_close_seconds"] = settings.door_close
        building["reversal_seconds"] = settings.turn
        building["transfer_seconds"] = settings.transfer
        building["rules"] = _RULE_SETS[settings.rules]
        building["cost_type"] = _COST_TYPES[settings.cost]
        building["lobby_fraction"] = self.traffic.lobby_fraction
        building["floor_heights"][:num_floors] = self.heights
        building["population_fractions"][:num_floors] = population / population.sum()
        distances = np.abs(self.heights[:, None] - self.heights)
        building["flight_times"][:num_floors, :num_floors] = self.drive.compute_flight_time(
            distances
        )
        building["commit_times"][:num_floors, :num_floors] = self.drive.compute_commit_time(
            distances
        )
        # The delay is measured for a stop in the middle of a four-floor flight.
        half_flight_time, full_flight_time = self.drive.compute_flight_time(
            np.array([2, 4]) * self.heights[-1] / (num_floors - 1)
        )
        building["stop_delay_seconds"] = (
            2 * half_flight_time - full_flight_time + settings.door_open + settings.door_close
        )

    def get_notes(self) -> list[str]:
        if not self.settings.passengers:
            return []
        return [
            f"{self.traffic.expected_passenger_count:,.0f} listed passengers replace task.traffic. "
            "--set task.passengers= restores it."
        ]


def _get_floor_values(settings: ElevatorSettings, name: str) -> Array:
    """Return the setting `name` as an array of shape [num_floors], with 0 for the lobby."""
    values = getattr(settings, name)
    expected_count = settings.floors - 1
    if isinstance(values, tuple) and len(values) != expected_count:
        raise InputError(
            f"task.{name} has {len(values)} numbers. With task.floors={settings.floors} it takes "
            f"one number, or {expected_count}: one for each floor above the lobby."
        )
    return np.append(0.0, np.broadcast_to(values, expected_count))
