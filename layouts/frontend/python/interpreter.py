"""The Python interpreter: variables that alias mutable objects, and first-class functions."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from layouts.core.context import Context
from layouts.core.dtypes import DType, find_dtype
from layouts.core.errors import LayoutError
from layouts.core.tensor import Tensor, get_layout
from layouts.frontend.ast import (
    Assignment,
    Constant,
    DefinitionStatement,
    Expression,
    FunctionDefinition,
    Identifier,
    MemberAccess,
    OperatorExpression,
    Statement,
    StructDefinition,
    get_unqualified_name,
)
from layouts.frontend.base_interpreter import BaseInterpreter
from layouts.frontend.cute.dsl_helpers import defer_helper_call
from layouts.frontend.cute.int_tuple_functions import apply_coordinate
from layouts.frontend.cute.library import is_cute_function
from layouts.frontend.interpreter.dynamic_integers import (
    ANY_INTEGER,
    ASSUMED_INTEGER,
    INDEX_FUNCTIONS,
    is_known_integer,
)
from layouts.frontend.interpreter.integers import is_integer_type
from layouts.frontend.interpreter.lazy_values import (
    UNBOUND,
    Lazy,
    LazyDeclaration,
    Variable,
    make_ready,
)
from layouts.frontend.interpreter.scopes import (
    EAGER_TYPES,
    Definition,
    ExternalName,
    ItemSequence,
    KeywordArguments,
    MutableContainer,
    NativeObject,
    OverloadSet,
    Scope,
    VariableAddress,
    collect_references,
    copy_with_aliases,
)
from layouts.frontend.interpreter.statements import StatementExecutor
from layouts.frontend.python import objects, sequences
from layouts.frontend.python.arithmetic import to_dsl_integer
from layouts.frontend.python.builtins import try_call_builtin
from layouts.frontend.python.host_calls import (
    find_tensor_member,
    set_tensor_member,
    to_traced_argument,
    try_call_host_function,
)
from layouts.frontend.python.module_loader import ModuleLoader
from layouts.frontend.python.name_resolution import (
    get_module_scope,
    iter_shared_variables,
    resolve_read_target,
    resolve_write_target,
)
from layouts.frontend.python.operators import SPECIAL_OPERATORS, apply_python_operator
from layouts.frontend.python.sequences import (
    collect_elements,
    get_contents,
    iter_elements,
    make_list,
    make_tuple,
    update_container,
)
from layouts.frontend.python.torch_tensors import HOST_TENSOR_METHODS, HostTensor
from layouts.frontend.values import MAYBE_TRACED, NotLayoutError, RuntimeInputError, require_integer
from layouts.sheets.scopes import CUDA_BUILTINS
from layouts.sheets.values import TypeInfo, Value, make_call_node, make_value

# The attributes of the DSL's pipeline states and work tiles, and the functions that create them.
_PIPELINE_ATTRIBUTES = ("index", "count", "phase", "tile_idx")
_STATE_FACTORIES = (
    "make_pipeline_state",
    "PipelineState",
    "initial_work_tile_info",
    "get_current_work",
)


class PythonInterpreter(BaseInterpreter):
    """Python's semantics for `BaseInterpreter`.

    Imports are also searched in `search_directories`.
    """

    separator = "."
    has_templates = is_coordinate_first = False

    def __init__(
        self,
        context: Context,
        overrides: Mapping[str, Expression],
        read_file: Callable[[Path], str],
        search_directories: Sequence[Path],
    ) -> None:
        super().__init__(context, overrides)
        self.module_loader = ModuleLoader(self, read_file, search_directories)

    def evaluate_literal(self, constant: Constant) -> Value:
        return make_value(constant.value).with_type(constant.type)

    def capture_snapshot(self, lazy: Lazy) -> Lazy:
        payload = lazy.payload
        if isinstance(payload, MutableContainer | VariableAddress):
            return self.capture_snapshot(self.read_variable(payload.variable))
        if isinstance(payload, ItemSequence) and collect_references(lazy):
            return lazy.transform_value(
                lambda value: value.with_payload(
                    replace(payload, items=(*map(self.capture_snapshot, payload.items),))
                )
            )
        return lazy

    def force_value(self, lazy: Lazy) -> Value:
        if isinstance((value := self.force_raw(self.capture_snapshot(lazy))).payload, float):
            raise NotLayoutError(f"{value.payload} is not an integer")
        return value

    def is_true(self, lazy: Lazy) -> bool:
        payload = lazy.payload
        if sequence := get_contents(self, lazy):
            return bool(sequence.items)
        if isinstance(payload, Scope | OverloadSet):
            class_scope = objects.get_class(payload)
            truth_methods = (
                objects.find_class_variable(objects.compute_mro(class_scope), method_name)
                for method_name in ("__bool__", "__len__")
                if class_scope
            )
            if not any(truth_methods) and not (
                class_scope and "unknown_base" in class_scope.traits
            ):
                return True
        value = self.force_raw(lazy)
        return bool(
            value.payload
            if isinstance(value.payload, tuple | str | float | None)
            else require_integer(value)
        )

    def iter_items(self, lazy: Lazy) -> Iterator[Lazy]:
        return iter_elements(self, lazy)

    def apply_name_type(self, name: ExternalName, type_info: TypeInfo, value: Value) -> Value:
        return (
            value.with_type("i32")
            if name.path[0] in CUDA_BUILTINS
            else value.with_type(type_info)
            if type_info.name
            else value
        )

    def evaluate_external_name(self, name: ExternalName, type_info: TypeInfo) -> Value:
        if name.owner and name.path == ("layout",):
            # The DSL's layout atoms are composed layouts, represented as tensors with a placeholder
            # pointer.
            payload = (owner := self.force_value(name.owner)).payload
            if (
                isinstance(payload, Tensor)
                and payload.pointer.is_placeholder
                and payload.pointer.swizzle
            ):
                return owner
        if name.owner and isinstance(
            host_tensor := (owner := self.force_value(name.owner)).payload, HostTensor
        ):
            if name.path[0] not in ("shape", "dtype", "ndim"):
                raise NotLayoutError(f"unsupported attribute {name} of a host tensor")
            return make_value(HOST_TENSOR_METHODS[name.path[0]](host_tensor)).inherit_notes([owner])
        if name.path[:2] in (("sys", "argv"), ("os", "environ")):
            raise RuntimeInputError(f"{name} is known only when the script runs")
        if name.path[0] in ("torch", "numpy") and (dtype := find_dtype(str(name))):
            return make_value(dtype)
        return self.library.evaluate_name(name)

    # Variables and attributes

    def find_variable(self, scope: Scope, name: str) -> Variable | None:
        variable = resolve_read_target(self, scope, name)
        return (
            None
            if variable.value is UNBOUND and get_module_scope(scope).variables.get(name) is variable
            else variable
        )

    def lookup_name(self, name: str, scope: Scope) -> Lazy:
        if name == "__name__":
            return make_ready("".join(get_module_scope(scope).path) or "__main__")
        return super().lookup_name(name, scope)

    def get_target_variable(self, scope: Scope, name: str) -> Variable:
        return resolve_write_target(self, scope, name)

    def declare_members(self, body: Sequence[Statement], scope: Scope) -> None:
        raise AssertionError(body)

    def execute_definition(self, statement: DefinitionStatement, scope: Scope) -> Lazy:
        assert statement.value is not None
        return self.evaluate_expression(statement.value, scope)

    def invalidate_name(self, scope: Scope, name: str) -> None:
        self.invalidate_variable(self.get_target_variable(scope, name), self.current_cause)

    def get_override_or_unknown(self, variable: Variable, cause: str = "") -> Lazy:
        """Return the override of `variable`, or an unknown, of integer type if its value was."""
        result = super().get_override_or_unknown(variable, cause)
        is_counter = (
            is_known_integer(variable.value)
            and not variable.override
            and isinstance(result.payload, ExternalName)
        )
        return Lazy.from_outcome(result().with_type(ANY_INTEGER)) if is_counter else result

    def merge_variable_values(
        self, variable: Variable, values: Sequence[Lazy], condition_error: LayoutError, line: int
    ) -> Lazy:
        return (
            self.get_override_or_unknown(variable)
            if variable.override
            else self.make_undecided(values, condition_error)
        )

    def to_mutable(self, lazy: Lazy) -> Lazy:
        """Return `lazy` as a mutable container if it is a list or dict, as from an override."""
        payload = lazy.payload
        if isinstance(payload, ItemSequence) and payload.kind in ("list", "dict"):
            return make_list(self, payload.items, payload.keys if payload.kind == "dict" else None)
        return lazy

    def prepare_binding(self, name: str, value: Lazy) -> Lazy:
        """Return `value` in the form in which the variable `name` stores it.

        A single-pass iterator becomes unknown, because its position is not tracked.
        """
        payload = (value := self.to_mutable(value)).payload
        if isinstance(payload, NativeObject) and payload.is_single_pass and name[0] != "$":
            self.mark_escaped(payload.callbacks)
            return copy_with_aliases(
                Lazy.from_outcome(
                    LayoutError(f"{name} is an iterator, whose position is not tracked")
                ),
                [value],
            )
        if name[0] == "$":
            return value
        if isinstance(payload, MutableContainer) and not payload.variable.name:
            payload.variable.name = name
        return self.attach_name(value, name)

    def _store_value(self, variable: Variable, value: Lazy) -> Lazy:
        """Assign `value` to `variable`, and return what was stored.

        The user's override replaces the first value, and is the fallback for a later one that is
        unknown.
        """
        if (override := variable.override) and (
            variable.value is UNBOUND or variable.value.payload is None
        ):
            value = override()
        elif override and not isinstance(value.payload, (*EAGER_TYPES, int, type(None))):
            value = copy_with_aliases(
                Lazy(partial(self._force_with_fallback, value, override)), [value]
            )
        if variable.escape_guard and variable.escape_guard.value.is_volatile:
            self.mark_escaped([value])
        self.assign_variable(variable, value := self.prepare_binding(variable.name, value))
        return value

    def _force_with_fallback(self, value: Lazy, override: Callable[[], Lazy]) -> Value:
        try:
            return self.force_raw(value)
        except LayoutError:
            return self.force_raw(override())

    def evaluate_assignment(self, expression: Assignment, scope: Scope) -> Lazy:
        target, symbol = expression.target, expression.symbol
        value = None if symbol else self.evaluate_expression(expression.value, scope)
        is_deleted = (
            isinstance(expression.value, OperatorExpression)
            and expression.value.symbol == "deleted"
        )
        subexpressions = (
            [target.owner] if isinstance(target, MemberAccess) else getattr(target, "operands", ())
        )
        operands = [self.evaluate_expression(operand, scope) for operand in subexpressions]
        if value is None:
            old_value = (
                self.lookup_name(target.text, scope)
                if isinstance(target, Identifier)
                else self.get_member(operands[0], target.name, scope)
                if isinstance(target, MemberAccess)
                else self._dispatch_operator(getattr(target, "symbol", ""), operands)
            )
            value = self._apply_augmented(
                symbol, old_value, self.evaluate_expression(expression.value, scope)
            )
        if isinstance(target, Identifier):
            if (
                isinstance(value, LazyDeclaration)
                and not (variable := self.get_target_variable(scope, target.text)).override
            ):
                self.journal.write_variable(variable, value)
                return make_ready(None)
            value = value.resolve_declaration() if isinstance(value, LazyDeclaration) else value
            if is_deleted:
                self.assign_variable(self.get_target_variable(scope, target.text), UNBOUND)
                return value
            return self._store_value(self.get_target_variable(scope, target.text), value)
        if isinstance(target, MemberAccess):
            return self.set_member(operands[0], target.name, UNBOUND if is_deleted else value)
        if operands and isinstance(container := operands[0].payload, MutableContainer):
            update_container(
                self,
                container,
                partial(
                    sequences.assign_subscript, self, operands[1:], None if is_deleted else value
                ),
                [*operands[1:], value],
            )
        else:
            self.mark_escaped([*operands, value])
        return value

    def _apply_augmented(self, symbol: str, old_value: Lazy, value: Lazy) -> Lazy:
        """Return the result of `old_value symbol= value`.

        A list or dictionary is modified in place, so all its aliases change.
        """
        if not isinstance(old_value.payload, MutableContainer):
            self.mark_escaped([] if isinstance(old_value.payload, EAGER_TYPES) else [old_value])
            if not old_value.may_be_layout:
                # otherwise a loop builds a long chain of deferred values
                old_value.compute_outcome()
            return self.apply_operator(symbol, old_value, value)

        def update_contents(sequence: ItemSequence) -> ItemSequence:
            operand = make_list(self, collect_elements(self, value)) if symbol == "+" else value
            return (
                replace(
                    sequence,
                    items=collect_elements(self, self.apply_operator(symbol, old_value, operand)),
                )
                if sequence.kind == "list"
                else sequences.merge_dictionaries(self, sequence, [value], ())
            )

        update_container(self, old_value.payload, update_contents, [value])
        return old_value

    def set_member(self, owner: Lazy, name: str, value: Lazy) -> Lazy:
        """Assign `value` to the attribute `name` of `owner`. `UNBOUND` deletes the attribute."""
        payload, class_scope = owner.payload, objects.get_class(owner.payload)
        if isinstance(payload, VariableAddress):
            set_tensor_member(self, owner, name, value)
        elif isinstance(payload, NativeObject) and payload.set_member:
            payload.set_member(name, self.prepare_binding(name, value))
            return value
        class_variable = class_scope and objects.find_class_variable(
            objects.compute_mro(class_scope), name
        )
        if (
            not isinstance(payload, Scope)
            or name == "__class__"
            or (
                class_variable
                and getattr(class_variable.value.payload, "decorator", "") == "property"
            )
        ):
            self.mark_escaped([owner, value])
            return value
        variable = objects.get_attribute_variable(self, payload, name)
        if value is UNBOUND:
            self.journal.write_variable(
                variable, variable.value if variable.value.is_volatile else UNBOUND
            )
            return value
        return self._store_value(variable, value)

    def get_member(self, owner: Lazy, name: str, scope: Scope) -> Lazy:
        payload = owner.payload
        if objects.get_class(payload):
            return objects.get_attribute(self, owner, name)
        if name == "T" and (
            member := try_call_host_function(self, ExternalName((name,), owner=owner), (), ())
        ):
            return member
        if isinstance(payload, VariableAddress):
            member = find_tensor_member(self, owner, name)
            return member or self.get_external_member(self.capture_snapshot(owner), name)
        if isinstance(payload, ItemSequence | MutableContainer):
            return sequences.get_container_method(self, owner, name)
        if isinstance(payload, str) and name in sequences.STRING_METHODS:
            return make_ready(
                NativeObject((), call=partial(sequences.call_string_method, self, payload, name))
            )
        if isinstance(payload, NativeObject) and payload.get_member:
            return payload.get_member(name)
        if (
            isinstance(payload, OverloadSet)
            and payload.decorator == "property"
            and name in ("setter", "deleter")
        ):
            return make_ready(NativeObject((), call=lambda *_: owner))
        if (
            isinstance(payload, ExternalName)
            and payload.is_runtime
            and name in _PIPELINE_ATTRIBUTES
        ):
            integer = self.get_external_member(owner, name)().with_type(ASSUMED_INTEGER)
            if name != "tile_idx":
                return copy_with_aliases(Lazy.from_outcome(integer), [owner])
            items = (replace(payload, path=(f"{payload}.{name}[{index}]",)) for index in range(3))
            return make_tuple(Lazy.from_outcome(integer.with_payload(item)) for item in items)
        return self.get_external_member(owner, name)

    # Expressions

    def evaluate_operands(self, expressions: Sequence[Expression], scope: Scope) -> list[Lazy]:
        values, failure = list[Lazy](), None
        for expression in expressions:
            is_unpacked = isinstance(expression, OperatorExpression) and expression.symbol == "..."
            value = self.evaluate_expression(
                expression.operands[0] if is_unpacked else expression,  # type: ignore[attr-defined]
                scope,
            )
            try:
                values += collect_elements(self, value) if is_unpacked else [value]
            except LayoutError as error:
                failure = error
                values.append(value)
        if failure:
            self.mark_escaped(values)
            raise failure
        return values

    def apply_operator(self, symbol: str, *operands: Lazy) -> Lazy:
        return apply_python_operator(self, symbol, operands)

    def _dispatch_operator(self, symbol: str, operands: Sequence[Lazy]) -> Lazy:
        """Apply the operator `symbol` to `operands`, returning a `LayoutError` as a value."""
        try:
            return (
                SPECIAL_OPERATORS[symbol](self, *operands)
                if symbol in SPECIAL_OPERATORS
                else apply_python_operator(self, symbol, operands)
            )
        except LayoutError as error:
            self.mark_escaped(
                operand for operand in operands if isinstance(operand.payload, Scope | NativeObject)
            )
            return copy_with_aliases(Lazy.from_outcome(error.with_traceback(None)), operands)

    def evaluate_operator(self, expression: OperatorExpression, scope: Scope) -> Lazy:
        symbol, (first, *remaining) = expression.symbol, expression.operands or (None,)
        if symbol == "import" and first:
            return self._evaluate_import(
                first, *(getattr(operand, "value", "") for operand in remaining), scope=scope
            )
        if symbol == "?:" and first:
            return self.evaluate_conditional(
                self.evaluate_expression(first, scope),
                [partial(self.evaluate_expression, operand, scope) for operand in remaining],
            )
        if symbol in ("and", "or") and first:
            left = self.evaluate_expression(first, scope)
            branches: list[Callable[[], Lazy]] = [
                partial(self.evaluate_expression, OperatorExpression(symbol, (*remaining,)), scope),
                lambda: left,
            ]
            return (
                self.evaluate_conditional(left, branches if symbol == "and" else branches[::-1])
                if remaining
                else left
            )
        return self._dispatch_operator(symbol, self.evaluate_operands(expression.operands, scope))

    def _evaluate_import(self, fallback: Expression, *fields: Any, scope: Scope) -> Lazy:
        """Return the module or member that an import binds, or `fallback` if no file is found.

        A module that the file never refers to again is imported for its side effects, so it is
        loaded immediately.
        """
        (level, module, name, is_side_effect_only), loader = fields, self.module_loader
        path = (
            loader.find_module(self.current_span.file, level, module)
            if self.current_span.file
            else None
        )
        if path is None:
            return self.evaluate_expression(fallback, scope)
        if name == "*":
            variables = loader.load_scope(path).variables
            exported = variables["__all__"].value if "__all__" in variables else None
            public_names = [
                variable_name
                for variable_name, variable in variables.items()
                if variable_name[0] not in "_$" and variable.value is not UNBOUND
            ]
            for exported_name in (
                [str(item.payload) for item in collect_elements(self, exported)]
                if exported
                else public_names
            ):
                self.journal.write_variable(
                    self.get_target_variable(scope, exported_name),
                    LazyDeclaration(partial(loader.get_member, path, exported_name)),
                )
            return make_ready(None)
        if is_side_effect_only:
            loader.load_scope(path)
        return (
            LazyDeclaration(partial(loader.get_member, path, name))
            if name
            else loader.make_module_object(path)
        )

    # Functions

    def evaluate_definition(self, definition: Definition, scope: Scope) -> Lazy:
        if isinstance(definition, StructDefinition):
            return objects.create_class(self, definition, scope)
        assert isinstance(definition, FunctionDefinition)
        defaults = {
            parameter.name: self.evaluate_expression(parameter.default, scope)
            for parameter in definition.parameters
            if parameter.default
        }
        overload_set = OverloadSet(
            {definition: scope}, self.journal.advance_time(), defaults=defaults
        )
        if definition.kind != "comprehension":
            self.executors[-1].trace.definitions.append((overload_set, definition))
        return make_ready(overload_set)

    def create_frame(
        self,
        overload_set: OverloadSet,
        function: FunctionDefinition,
        arguments: Sequence[Lazy],
        keywords: KeywordArguments,
    ) -> Scope:
        definition_scope = overload_set.definition_scopes[function]
        frame = self.create_scope(
            definition_scope,
            "function",
            None if function.kind == "comprehension" else function.name or "lambda",
        )
        frame.function, frame.traits = function, set(overload_set.traits)
        positional, named_arguments = (
            [*filter(None, [overload_set.receiver]), *arguments],
            dict(keywords),
        )
        for parameter in function.parameters:
            if parameter.kind == "variadic":
                value, positional = make_tuple(positional) if positional or self.depth else None, []
            elif parameter.kind == "keywords":
                value, named_arguments = (
                    make_list(self, named_arguments.values(), map(make_ready, named_arguments))
                    if named_arguments or self.depth
                    else None,
                    {},
                )
            else:
                argument = (
                    positional.pop(0)
                    if positional and parameter.kind == "positional"
                    else named_arguments.pop(parameter.name, None)
                )
                value = self.resolve_parameter(
                    frame, parameter.name, argument, overload_set.defaults.get(parameter.name)
                )
            if value and "traced" in overload_set.traits:
                value = to_traced_argument(self, value)
            variable = self.bind_variable(
                frame, parameter.name, value and self.prepare_binding(parameter.name, value)
            )
            variable.is_parameter = True
            variable.value = variable.value if value else self.get_override_or_unknown(variable)
            if (
                "traced" in overload_set.traits
                and get_unqualified_name(parameter.type).removeprefix("U").lower().startswith("int")
                and get_unqualified_name(parameter.type) != "int"
                and not isinstance(variable.value.payload, EAGER_TYPES)
            ):
                variable.value = variable.value.transform_value(
                    lambda argument_value: (
                        argument_value
                        if argument_value.type.name
                        else argument_value.with_type(MAYBE_TRACED)
                    )
                )
        if positional or named_arguments:
            raise LayoutError(
                f"{function.name or 'the lambda'} is called with unexpected arguments"
            )
        return frame

    def apply_opaque_call(self, callee: Lazy, arguments: Sequence[Lazy]) -> None:
        if isinstance(callee.payload, ExternalName) and callee.payload.derived_object:
            objects.invalidate_attributes(self, callee.payload.derived_object)
        self.mark_escaped([callee, *arguments])

    def _expand_keywords(self, keywords: KeywordArguments) -> Iterator[tuple[str, Lazy]]:
        """Yield each name and value of `keywords`, expanding the `**` arguments."""
        for key, value in keywords:
            if key:
                yield key, value
            elif (dictionary := get_contents(self, value)) and dictionary.kind == "dict":
                yield from zip(
                    (str(self.force_value(dict_key).payload) for dict_key in dictionary.keys),
                    dictionary.items,
                    strict=True,
                )
            else:
                self.force_value(value)
                raise LayoutError("the argument after ** must be a dict")

    def dispatch_call(
        self, callee: Lazy, arguments: Sequence[Lazy], keywords: KeywordArguments, scope: Scope
    ) -> Lazy:
        payload, keywords = callee.payload, [*self._expand_keywords(keywords)]
        if isinstance(payload, OverloadSet):
            return self._call_user_function(payload, arguments, keywords)
        if isinstance(payload, NativeObject) and payload.call:
            return payload.call(arguments, keywords)
        if isinstance(payload, Scope):
            if payload.is_object:
                return self.call_function(
                    self.get_member(callee, "__call__", scope), arguments, keywords, scope
                )
            return objects.create_instance(self, payload, arguments, keywords)
        all_arguments = [*arguments, *(value for _, value in keywords)]
        if (
            isinstance(payload, ExternalName)
            and payload.is_unknown
            and payload.path[-1] in _STATE_FACTORIES
        ):
            return self._call_external(replace(payload, owner=callee), callee, arguments, keywords)
        if (
            isinstance(payload, ExternalName)
            and not payload.is_unknown
            and str(payload) not in self.overrides
        ):
            return (
                try_call_builtin(self, payload, arguments, keywords, scope)
                or defer_helper_call(self, payload, arguments, keywords)
                or try_call_host_function(self, payload, arguments, keywords)
                or self._call_external(payload, callee, arguments, keywords)
            )
        self.apply_opaque_call(callee, all_arguments)
        return copy_with_aliases(
            Lazy(partial(self._call_value, callee, [*map(self.capture_snapshot, all_arguments)])),
            [callee],
        )

    def _call_external(
        self,
        name: ExternalName,
        callee: Lazy,
        arguments: Sequence[Lazy],
        keywords: KeywordArguments,
    ) -> Lazy:
        """Call `name`, which is neither defined in the program nor a modeled builtin."""
        all_arguments = [*arguments, *(argument for _, argument in keywords)]
        if (
            name.owner
            and name.path == ("allocate",)
            and arguments
            and isinstance(arguments[0].payload, Scope)
        ):
            return arguments[0]  # a cute.struct, whose fields are pointers
        if name.path[-1] in _STATE_FACTORIES and (name.owner or name.path[0] == "cutlass"):
            self.apply_opaque_call(callee, all_arguments)
            return make_ready(
                ExternalName((f"{name.path[-1]}()",), is_unknown=True, is_runtime=True)
            )
        if name.path[-1] in INDEX_FUNCTIONS and not all_arguments and not name.owner:
            return callee.with_lvalue(None)
        if name.path[-1] in ("retrieve_tmem_ptr", "retrieve_ptr") and all_arguments:
            element_type = next(
                (value for key, value in keywords if key in ("element_type", "dtype")),
                all_arguments[0],
            )
            return self.defer_call(
                lambda dtype: self.evaluate_node(make_call_node("make_tmem_ptr", dtype)),
                element_type,
            )
        result = self.library.defer_call(name, arguments, keywords)
        if not name.owner and (is_cute_function(name) or name.path[0] in ("cute", "cutlass")):
            # The DSL modifies no list or object, but it may call a function argument.
            self.mark_escaped(
                make_ready(referent)
                for argument in all_arguments
                for referent in collect_references(argument)
                if isinstance(referent, OverloadSet)
            )
        elif not (is_cute_function(name) and name.owner and name.owner.may_be_layout):
            self.apply_opaque_call(callee, all_arguments)
        return result

    def _call_value(self, callee: Lazy, arguments: Sequence[Lazy]) -> Value:
        """Call a value that is not a function: a layout or tensor, or an integer type."""
        target = self.force_callee(callee)
        if not arguments:  # the override of a call such as `block_rank_in_cluster()`
            return target
        if (
            isinstance(target.payload, DType)
            and len(arguments) == 1
            and is_integer_type(target.payload)
        ):
            return to_dsl_integer(self.force_raw(arguments[0]), target.payload.name)
        if not get_layout(target.payload):
            raise NotLayoutError("cannot call a value that is not a function, a layout or a tensor")
        return apply_coordinate(
            self,
            target,
            self.force_value(arguments[0] if len(arguments) == 1 else make_tuple(arguments)),
        )

    def _call_user_function(
        self, overload_set: OverloadSet, arguments: Sequence[Lazy], keywords: KeywordArguments
    ) -> Lazy:
        """Call the function `overload_set`, which the program defines.

        Raise `LayoutError` for a generator, or for a cached function whose cache could change the
        result.
        """
        (function,), checkpoint = overload_set.functions, self.journal.create_checkpoint()
        if function.kind == "generator":
            raise LayoutError(f"unsupported call of the generator {overload_set}")
        frame = self.create_nested_frame(overload_set, function, arguments, keywords)
        result = self.run_function(overload_set, function, frame)
        if "cached" in overload_set.traits:
            first_call_time = overload_set.declaration_times.setdefault(function, checkpoint.time)
            is_stale = any(
                variable.created_time <= checkpoint.time
                and first_call_time < variable.modified_time
                for variable in self.journal.reads[checkpoint.read_count :]
            )
            if is_stale or self.journal.collect_writes(checkpoint):
                raise LayoutError(f"{overload_set} may return a cached result")
            self.mark_escaped([result])
        return result

    def execute_function(self, executor: StatementExecutor, function: FunctionDefinition) -> Lazy:
        return executor.execute_body(function.body, make_ready(None))

    def get_methods(self, instance: Scope) -> Iterable[OverloadSet]:
        return [*objects.iter_methods(instance.parent)] if instance.parent else []

    def run_with_unknown_arguments(self, overload_set: OverloadSet) -> None:
        shared_variables = [*iter_shared_variables(self, overload_set)]
        # a container or object that is bound to it later escapes too
        for variable, _ in shared_variables:
            if variable.value is UNBOUND:
                variable.escape_guard = variable.escape_guard or Variable(
                    "$lent", UNBOUND, variable.created_time
                )
                self.mark_volatile(variable.escape_guard, self.current_cause, make_ready(None))
        mutable_referents = (
            referent
            for variable, _ in shared_variables
            for referent in collect_references(variable.value)
            if not isinstance(referent, OverloadSet)
        )
        if (
            overload_set.receiver
            or (
                overload_set.defaults
                and any(map(collect_references, overload_set.defaults.values()))
            )
            or any(is_assigned for _, is_assigned in shared_variables)
            or any(mutable_referents)
        ):
            super().run_with_unknown_arguments(overload_set)

    def invalidate_effects(self, overload_set: OverloadSet, cause: str) -> None:
        self.mark_escaped(
            [*filter(None, [overload_set.receiver]), *overload_set.defaults.values()], cause
        )
        for variable, is_assigned in [*iter_shared_variables(self, overload_set)]:
            if is_assigned:
                self.mark_volatile(variable, cause)
            elif not isinstance(variable.value.payload, OverloadSet):
                self.mark_escaped([variable.value], cause)
