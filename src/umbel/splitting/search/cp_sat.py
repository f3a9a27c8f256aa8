"""Finds and proves the optimum of a small problem, with the CP-SAT solver of OR-Tools."""

import math
from dataclasses import replace
from fractions import Fraction
from typing import Any

import numpy as np
from ortools.sat.python import cp_model

from umbel.splitting.plan.footprint import flash_bytes, ram_bits
from umbel.splitting.plan.placement import NO_NODE, WeightPlacement
from umbel.splitting.search.baselines import to_assignment
from umbel.splitting.search.budget import SearchBudget
from umbel.splitting.search.problem import PlacementProblem

_STEPS_PER_SOLVER_SECOND = 200_000
_MAX_DENOMINATOR = 10**6


def solve(
    problem: PlacementProblem, to_beat: float, budget: SearchBudget
) -> tuple[WeightPlacement | None, float]:
    """Look for a placement that costs less than `to_beat`. Returns it or None, and a lower bound.

    The model leaves out the bit masks of sparse blocks. Its bound therefore holds, but its
    placement may need a few bytes more flash than a node has.
    """
    weight = Fraction(problem.memory_weight).limit_denominator(_MAX_DENOMINATOR)
    model = _SolverModel(problem, weight)
    if math.isfinite(to_beat):
        model.model.add(model.worst < round(to_beat * weight.denominator))
    solver = cp_model.CpSolver()
    solver.parameters.num_workers = 1
    solver.parameters.linearization_level = 0
    solver.parameters.catch_sigint_signal = False
    solver.parameters.max_time_in_seconds = budget.seconds_left
    solver.parameters.max_deterministic_time = budget.steps_left / _STEPS_PER_SOLVER_SECOND
    status = solver.solve(model.model)
    if status == cp_model.INFEASIBLE:
        return None, to_beat
    if status not in (cp_model.OPTIMAL, cp_model.FEASIBLE):
        return None, 0.0
    return model.placement(solver), round(solver.best_objective_bound / weight.denominator, 9)


class _SolverModel:
    """The costs of Section V as constraints, with a Boolean for each weight and node."""

    def __init__(self, problem: PlacementProblem, memory_weight: Fraction) -> None:
        self.problem, self.model = problem, cp_model.CpModel()
        self.nodes = range(problem.nodes)
        self.holds = {
            (depth, int(row), int(column)): self._one_node()
            for depth, mask in enumerate(problem.masks)
            for row, column in np.argwhere(mask)
        }
        for row, column in np.argwhere(problem.pinned != NO_NODE):
            self.model.add(self.holds[0, row, column][problem.pinned[row, column]] == 1)
        self.owns: dict[tuple[int, int], list[Any]] = {}
        self.rx, self.tx, self.neurons, self.inner = np.zeros((4, problem.nodes), object)
        for depth, size in enumerate(problem.sizes):
            for neuron in range(size):
                self._add_neuron(depth, neuron)
        self.worst = self.model.new_int_var(0, 2**48, "worst")
        for node in self.nodes:
            self._add_limits(node, memory_weight)
        self.model.minimize(self.worst)

    def placement(self, solver: cp_model.CpSolver) -> WeightPlacement:
        """Convert the solver's solution to a placement."""

        def chosen(choice: list[Any]) -> int:
            return next(node for node in self.nodes if solver.value(choice[node]))

        holders = np.array([chosen(choice) for choice in self.holds.values()])
        placement = self.problem.place(to_assignment(self.problem.masks, holders))
        if placement.owners is None:
            return placement
        for (depth, neuron), choice in self.owns.items():
            placement.owners[depth - 1][neuron] = chosen(choice)
        return replace(placement)

    def _one_node(self) -> list[Any]:
        choice = [self.model.new_bool_var("") for _ in self.nodes]
        self.model.add_exactly_one(choice)
        return choice

    def _any(self, literals: list[Any]) -> Any:
        result = self.model.new_bool_var("")
        self.model.add_bool_or([*literals, ~result])
        for literal in literals:
            self.model.add_implication(literal, result)
        return result

    def _both(self, first: Any, second: Any) -> Any:
        return ~self._any([~first, ~second])

    def _add_neuron(self, depth: int, neuron: int) -> None:
        """Add one neuron's costs. Each list has an entry for each node, and then the sink."""
        yes, no = self.model.new_constant(1), self._any([])
        into = [h for (d, row, _), h in self.holds.items() if (d + 1, row) == (depth, neuron)]
        out = [h for (d, _, column), h in self.holds.items() if (d, column) == (depth, neuron)]
        is_output = depth == len(self.problem.masks)
        makes = [*(self._any([holds[node] for holds in into]) for node in self.nodes), no]
        reads = [*(self._any([holds[node] for holds in out]) for node in self.nodes), no]
        if depth == 0:
            makes[self.problem.sensors[neuron]] = yes  # NO_NODE indexes the sink
        if is_output:
            reads[-1] = yes
        owns = [no] * len(makes)
        if self.problem.has_owners and into and (out or is_output):
            owns = self.owns[depth, neuron] = [*self._one_node(), no]
            self._exchange(makes, owns)
            self._exchange(owns, reads)
        else:
            self._exchange(makes, reads)
        for node in self.nodes:
            touches = self._any([makes[node], reads[node], owns[node]])
            self.neurons[node] += touches
            self.inner[node] += touches if depth else 0

    def _exchange(self, has: list[Any], wants: list[Any]) -> None:
        for node in self.nodes:
            others = [other for other in range(len(has)) if other != node]
            self.rx[node] += sum(self._both(wants[node], has[other]) for other in others)
            self.tx[node] += self._both(has[node], self._any([wants[other] for other in others]))

    def _add_limits(self, node: int, weight: Fraction) -> None:
        problem, rx = self.problem, self.rx[node]
        neurons, inner = self.neurons[node], self.inner[node]
        held = sum(holds[node] for holds in self.holds.values())
        self.model.add_linear_constraint(held, problem.min_held, problem.max_held)
        cost = weight.denominator * (rx + self.tx[node]) + weight.numerator * (held + neurons)
        self.model.add(cost <= self.worst)
        if math.isfinite(flash := problem.flash_limits[node]):
            blocks = held * problem.byte_costs.value
            self.model.add(
                flash_bytes(problem.byte_costs, blocks, neurons, inner, rx) <= int(flash)
            )
        if math.isfinite(ram := problem.ram_limits[node]):
            self.model.add(ram_bits(problem.byte_costs, neurons, inner, rx) <= 8 * int(ram))
