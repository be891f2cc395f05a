"""A cluster of four blocks scales each row of 128 to the length `weight`, or makes the mistake that it is told to."""

from pathlib import Path

from opforge.generator import Definition, Entry, Family, Field, Launch, Parameters, Plan, Tensor
from opforge.generator.contract import DeclaredProblem

# Each mistake, and what the emulator says of it.
FAULTS = {
    "early_read": "read of global memory before wait_for_producer",
    "early_write": "write of global memory before wait_for_producer",
    "no_first_barrier": "may not have started",
    "no_first_wait": "a second arrival with no wait",
    "no_such_block": "block 4 of a cluster of 4",
    "past_the_end": "outside shared_memory",
    "block_left_out": "unwritten shared memory",
    "write_after_arrival": "unwritten shared memory",
    "no_release": "unwritten shared memory",
    "no_last_barrier": "has exited",
    "one_block_leaves": "divergent cluster barrier: blocks 4 and 5",
    "one_thread_leaves": "divergent barrier",
    "no_arrival": "a wait with no arrival",
    "no_last_wait": "an arrival with no wait",
}
FIELDS = [
    Field.pointer("x", "f32"),
    Field.pointer("weight", "f32"),
    Field.pointer("out", "f32", writable=True),
    Field.value("mistake", "s32"),
]
ENTRY = Entry(
    "kernel", "normalise", Parameters("Arguments", FIELDS), 32, waits=True, cluster=4, reads_early=("weight",)
)


class Normalise(Definition):
    name, description, elements = "clustered_normalise", "out = weight * x / |x|", ()
    template = Path(__file__).with_suffix(".cu.j2")
    configurations = ("only",)
    mistakes = ("none", *FAULTS)

    def entries(self, configuration):
        return [ENTRY]

    def tilers(self, configuration):
        return {}

    def problem(self, x, weight, mistake):
        return DeclaredProblem({"x": x, "weight": weight, "out": Tensor.dense("f32", x.shape)}, {"mistake": mistake})

    def plan(self, configuration, problem, target):
        batches, rows, _ = problem.tensors["x"].shape
        arguments = {"x": "x", "weight": "weight", "out": "out", **problem.values}
        return Plan([Launch(ENTRY, (rows * ENTRY.cluster, batches), arguments, shared_bytes=4 * ENTRY.cluster)])

    def check_calls(self):
        return []


NORMALISE = Normalise()
FAMILY = Family("clustered", [], lambda: [NORMALISE])
