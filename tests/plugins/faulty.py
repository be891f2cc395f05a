"""A copy kernel, with configurations that go wrong in different ways."""

from pathlib import Path

from opforge.generator import Definition, Entry, Family, Field, Flag, Launch, Parameters, Plan, Problem, Tensor

FIELDS = [Field.pointer("x", "f32"), Field.pointer("out", "f32", writable=True), Field.value("count", "s32")]
ENTRY = Entry("kernel", "copy", Parameters("Arguments", FIELDS), 32)


class Copy(Definition):
    name, description, elements = "faulty_copy", "out = x", ()
    template = Path(__file__).with_suffix(".cu.j2")
    configurations = ("first", "crashes", "wrong", "unwritten", "overruns", "uncompilable", "hangs", "last")

    def entries(self, configuration):
        return [ENTRY]

    def tilers(self, configuration):
        return {}

    def problem(self, x, *, out=None):
        return Problem({"x": x, "out": out or x})

    def plan(self, configuration, problem, target):
        return Plan([Launch(ENTRY, (1,), {"x": "x", "out": "out", "count": problem.tensors["x"].size})])

    def reference(self, x):
        return {"out": x}

    def example(self, count):
        return {"x": Tensor.dense("f32", (count,))}

    def check_calls(self):
        return [self.example(40)]


FAMILY = Family("faulty", [Flag("count", "40", "Elements.")], lambda: [Copy()])
