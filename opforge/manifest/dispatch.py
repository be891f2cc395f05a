"""The one way to launch: a call runs a printed plan that serves it, or makes one."""

from collections import deque
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any

from opforge.errors import ArgumentError
from opforge.generator import Definition
from opforge.generator.contract import declared_operands
from opforge.generator.team import TeamMemory
from opforge.manifest.call import Call, argument_names
from opforge.manifest.form import Form, identity
from opforge.manifest.printing import PrintedPlan, printed_plan
from opforge.manifest.stamp import recent_stamp, stamp
from opforge.manifest.trace import trace
from opforge.manifest.tracers import is_for_jax, is_jax_array, torch_is_exporting
from opforge.runtime.arrays import describe_all, library_of, stream_getter, stream_handle
from opforge.runtime.device import host_is_forced
from opforge.runtime.loan import Loan, can_borrow

MOST_PLANS = 1024

Args = tuple[Any, ...]
Keywords = dict[str, Any]


class Dispatcher:
    """One operation's plans. Threads share them with no lock: a plan that a race loses is made again."""

    def __init__(self, definition: Definition) -> None:
        self.definition = definition
        self._forms: dict[Hashable, Form] = {}
        self._forms_by_keywords: dict[tuple[str, ...], tuple[Form, ...]] = {}
        self._run_latest_form: Callable[..., Any] = lambda args, keywords, stream: None
        self._plans_by_age: deque[tuple[Hashable, Form, Hashable, PrintedPlan]] = deque()

    def call(self, args: Args, keywords: Keywords, stream: Any) -> Any:
        if stream is not None:
            stream = stream_handle(stream)
        result = self._run_latest_form(args, keywords, stream)
        if result is not None:
            return result
        for form in self._forms_by_keywords.get(tuple(keywords), ()):
            result = form.run(args, keywords, stream)
            if result is not None:
                self._run_latest_form = form.run
                return result
        if is_for_jax(args, keywords):
            from opforge.jax import call

            return call(self, args, keywords)
        if torch_is_exporting():
            from opforge.torch import exported_call

            return exported_call(self.definition, args, keywords, stream)
        if must_borrow(args, keywords):
            with borrowed(self.definition, args, keywords, stream) as (loan, args, keywords):
                return loan.settle(self.call(args, keywords, loan.stream))
        return self._first_call(args, keywords, stream)

    def _first_call(self, args: Args, keywords: Keywords, stream: int | None) -> Any:
        call = Call.of(self.definition, args, keywords)
        if not call.arrays:
            call.problem()  # Says which argument should have been an array.
        form_identity = identity(call)
        form = self._form(form_identity, call)
        # Read before the trace, so that a plan is never filed under a newer tuning table than it was made from.
        reading = form.read(args, keywords)
        plan = printed_plan(trace(call, form.varying), form.variables)
        key, values = reading
        form.add(key, plan)
        self._plans_by_age.append((form_identity, form, key, plan))
        self._replace(form_identity, form, form.keywords)
        self._run_latest_form = form.run
        if len(self._plans_by_age) > MOST_PLANS:
            self._forget_oldest()
        return plan(*values, stream)

    def _form(self, form_identity: Hashable, call: Call) -> Form:
        known = self._forms.get(form_identity)
        if known is None:
            return Form(call, frozenset(), _settings(call))
        # A family that declares no operands may compute anything from a size.
        varying = known.sizes_that_vary(call) if declared_operands(self.definition) else frozenset()
        return known if varying == known.varying_sizes else Form(call, varying, _settings(call))

    def _replace(self, form_identity: Hashable, form: Form | None, keywords: tuple[str, ...]) -> None:
        old = self._forms.pop(form_identity, None)
        forms = [each for each in self._forms_by_keywords.get(keywords, ()) if each is not old and each is not form]
        if form:
            self._forms[form_identity] = form
            forms.insert(0, form)
        if forms:
            self._forms_by_keywords[keywords] = tuple(forms)
        else:
            self._forms_by_keywords.pop(keywords, None)

    def _forget_oldest(self) -> None:
        form_identity, form, key, plan = self._plans_by_age.popleft()
        form.remove(key, plan)
        if not form.plans and self._forms.get(form_identity) is form:
            self._replace(form_identity, None, form.keywords)


def _settings(call: Call) -> list[Callable[[], Hashable]]:
    """What a plan depends on besides the arguments."""
    arrays = call.arrays.values()
    on_host = any(array.ordinal is None for array in arrays)
    settings: list[Callable[[], Hashable]] = [host_is_forced] if on_host else []
    # A team's ranks would notice a new table at different calls, and then disagree.
    if not any(isinstance(array.tensor, TeamMemory) for array in arrays):
        settings.append(stamp if on_host else recent_stamp)
    return settings


def must_borrow(args: Args, keywords: Keywords) -> bool:
    return any(library_of(value) is None and can_borrow(value) for value in (*args, *keywords.values()))


@contextmanager
def borrowed(
    definition: Definition, args: Args, keywords: Keywords, stream: int | None
) -> Iterator[tuple[Loan, Args, Keywords]]:
    """The arguments, with raw memory in place of each array that must be borrowed."""
    names = argument_names(definition, args, keywords)
    given = dict(zip(names, (*args, *keywords.values()), strict=True))
    arrays = describe_all(given)
    if stream is None:
        ordinal = next((array.ordinal for array in arrays.values() if array.ordinal is not None), None)
        stream = stream_getter(arrays)(ordinal)
    with Loan(stream) as loan:
        for name, value in given.items():
            if name not in arrays and can_borrow(value):
                if definition.writes(name) and is_jax_array(value):
                    raise ArgumentError(f"{name} is read-only, as every JAX array is; leave it out")
                given[name] = loan.borrow(name, value, is_written=definition.writes(name))
        yield loan, tuple(given[name] for name in names[: len(args)]), {name: given[name] for name in keywords}
