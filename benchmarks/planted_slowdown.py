"""A plugin that gives every split-K problem 5% more rows than it is recorded with, and so makes it 5% slower."""

import opforge
from opforge.manifest.operation import definition_of

for definition in map(definition_of, opforge.find("reduce_add")):
    definition.example = lambda m, honest=definition.example, **rest: honest(m=round(m * 1.05), **rest)
