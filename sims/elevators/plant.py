"""A batch of buildings with their cars and passengers."""

import numpy as np
from gymnasium.spaces import Discrete

from simyard.sims.common.arrays import Array, validate_discrete_actions
from simyard.sims.common.fields import Signal
from simyard.sims.elevators.model import ElevatorModel
from simyard.sims.elevators.simulation import events
from simyard.sims.elevators.simulation.state import (
    NO_INDEX,
    PASSENGER,
    SIMULATION_STATE,
    TRACE_SEGMENT,
    Command,
)
from simyard.sims.elevators.simulation.traffic import sample_transfer_times

# Enough for 16 continuously busy cars over a week. Only written rows use physical memory.
_MAX_TRACE_SEGMENTS = 4_000_000


class ElevatorPlant:
    def __init__(self, num_envs: int, model: ElevatorModel) -> None:
        self._model = model
        settings = model.settings
        is_destination_control = settings.rules == "destination"
        self.action_space = Discrete(settings.cars if is_destination_control else len(Command))
        self.sites = np.zeros(num_envs, SIMULATION_STATE)
        """The simulation state of each building."""
        self.people = np.zeros((num_envs, 0), PASSENGER)
        """Each building's passengers, padded to a common length."""
        self.traces = np.zeros((num_envs, 0), TRACE_SEGMENT)

    @property
    def clock(self) -> Array:
        return self.sites["clock"]

    def enable_tracing(self) -> None:
        self.traces = np.zeros((len(self.sites), _MAX_TRACE_SEGMENTS), TRACE_SEGMENT)

    def get_passengers(self, env_index: int) -> Array:
        return self.people[env_index, : self.sites[env_index]["passenger_count"]]

    def reset_state(self, env_index: int, rng: np.random.Generator) -> None:
        """Sample the whole episode in advance, so every dispatcher gets the same passengers."""
        trips = self._model.traffic.sample_trips(rng)
        passenger_count = len(trips.arrival)
        allocated_count = self.people.shape[1]
        if passenger_count > allocated_count:
            old_passengers = self.people
            self.people = np.zeros((len(self.sites), passenger_count * 5 // 4), PASSENGER)
            self.people[:, :allocated_count] = old_passengers
        passengers = self.people[env_index, :passenger_count]
        passengers["arrival_time"], passengers["origin"], passengers["destination"] = trips
        durations = self._model.settings.transfer * sample_transfer_times(rng, 2 * passenger_count)
        passengers["boarding_duration"], passengers["alighting_duration"] = durations.reshape(
            2, passenger_count
        )
        passengers["boarding_time"] = np.inf
        passengers["alighting_time"] = np.inf
        passengers["car"] = NO_INDEX
        events.reset_simulation(
            self._model.buildings, self.sites, self.people, self.traces, env_index, passenger_count
        )

    def signals(self) -> list[Signal]:
        if self._model.settings.rules == "destination":
            return [Signal("car", "its index, from 0")]
        return [Signal("command", "0 up, 1 down, 2 board going up, 3 board going down, 4 park")]

    def apply(self, commands: Array) -> None:
        """Apply one command per building, and simulate until each one's next decision."""
        if np.shape(commands) != self.sites.shape:
            raise ValueError(
                f"each building takes one integer: commands has shape {np.shape(commands)}, "
                f"expected {self.sites.shape}"
            )
        command_indices = validate_discrete_actions(np.asarray(commands), int(self.action_space.n))
        events.step_simulations(
            self._model.buildings, self.sites, self.people, self.traces, command_indices
        )
