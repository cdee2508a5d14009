"""The semantics specific to C++: declared types, references, overloads and objects as values."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import cast

from layouts.atoms.atom import Atom
from layouts.core.context import Context
from layouts.core.dtypes import DType, find_dtype
from layouts.core.errors import LayoutError
from layouts.core.layout import Layout
from layouts.core.pointer import Pointer
from layouts.core.result import make_warning
from layouts.core.tensor import Tensor, get_layout
from layouts.frontend.ast import (
    Assignment,
    Constant,
    DefinitionStatement,
    Expression,
    FunctionDefinition,
    Identifier,
    OperatorExpression,
    Parameter,
    ParsedProgram,
    Statement,
    TemplateId,
    collect_assigned_names,
    collect_identifiers,
    collect_unqualified_names,
    get_unqualified_name,
)
from layouts.frontend.base_interpreter import BaseInterpreter
from layouts.frontend.cpp import objects, overloads, struct_templates
from layouts.frontend.cpp.custom_atoms import TRAITS_BY_CONSUMER, CustomAtomBuilder
from layouts.frontend.cpp.integer_arithmetic import cast_integer
from layouts.frontend.cpp.library_functions import (
    access_element,
    attach_subobject_lvalue,
    call_external_function,
    collect_modifiable_names,
    parse_prelude,
)
from layouts.frontend.cpp.name_lookup import (
    iter_class_hierarchy,
    lookup_qualified,
    lookup_unqualified,
    resolve_if_deferred,
)
from layouts.frontend.cpp.objects import (
    AUTO,
    copy_value,
    default_initialize,
    direct_initialize,
    get_field_variables,
)
from layouts.frontend.cpp.operators import (
    EVALUATED_OPERAND_HANDLERS,
    UNEVALUATED_OPERAND_HANDLERS,
    apply_cpp_operator,
    create_expansion_scopes,
)
from layouts.frontend.cpp.pointer_provenance import mark_allocation, mark_launch_argument
from layouts.frontend.cpp.traits_specializations import TRAITS_TEMPLATES, is_traits_template
from layouts.frontend.cpp.type_system import (
    ArrayType,
    OpaqueFloat,
    convert_value,
    find_element_type,
    get_value_type,
    infer_type,
    is_empty_type,
    is_object,
    make_pointer_type,
)
from layouts.frontend.cpp.type_traits import apply_type_transformation, evaluate_value_trait
from layouts.frontend.cute.builtins import is_library_path
from layouts.frontend.cute.int_tuple_functions import (
    apply_coordinate,
    get_tuple_items,
    make_tuple_value,
)
from layouts.frontend.cute.library import LAYOUT_NAME_PATTERN, is_cute_name
from layouts.frontend.cute.traits_layouts import TRAITS_LAYOUT_PATTERN, find_traits_layout
from layouts.frontend.interpreter.integers import has_width
from layouts.frontend.interpreter.lazy_values import (
    UNBOUND,
    Lazy,
    Variable,
    VariablePart,
    get_mutable_variables,
    make_ready,
)
from layouts.frontend.interpreter.scopes import (
    EAGER_TYPES,
    Definition,
    ExternalName,
    ItemSequence,
    KeywordArguments,
    OverloadSet,
    Scope,
    VariableAddress,
    collect_references,
    copy_with_aliases,
)
from layouts.frontend.interpreter.statements import LaunchOperands, StatementExecutor
from layouts.frontend.interpreter.type_values import is_dynamic, make_pointer, to_dynamic, to_static
from layouts.frontend.values import UNKNOWN_SIGNEDNESS, NotLayoutError, require_integer
from layouts.sheets.scopes import CUDA_BUILTINS
from layouts.sheets.values import TypeInfo, Value, make_value

VECTOR_TYPES = ("device_vector", "host_vector", "universal_vector", "vector", "DeviceAllocation")
_RESIZE_METHODS = ("resize", "reset", "push_back", "emplace_back", "assign", "reallocate", "swap")
_SEQUENCED_OPERATORS = ("<<", ">>", "[]")  # the left operand of these is evaluated first


class CppInterpreter(BaseInterpreter):
    """The interpreter of a C++ `program` or, without one, of standalone expressions."""

    separator = "::"
    has_templates = is_coordinate_first = True

    def __init__(
        self,
        context: Context,
        overrides: Mapping[str, Expression],
        program: ParsedProgram | None = None,
    ) -> None:
        super().__init__(context, overrides)
        self.statements, self.file = (program.statements, program.file) if program else ((), None)
        self.may_resize_vectors = not collect_identifiers(self.statements).isdisjoint(
            _RESIZE_METHODS
        )
        self.custom_atoms = CustomAtomBuilder(self)
        self.declare_members(parse_prelude() if program else (), self.global_scope)

    def evaluate_literal(self, constant: Constant) -> Value:
        if constant.type in ("f32", "f64"):
            return make_value(
                OpaqueFloat(make_value(find_dtype(constant.type)), cast(float, constant.value))
            )
        return to_dynamic(make_value(constant.value)).with_type(constant.type)

    def capture_snapshot(self, lazy: Lazy) -> Lazy:
        return lazy

    def is_true(self, lazy: Lazy) -> bool:
        if isinstance((value := self.force_value(lazy)).payload, Pointer):
            raise NotLayoutError("cannot determine whether a pointer is null")
        return bool(require_integer(value))

    def convert_to_type(self, declared_type: Lazy, value: Lazy) -> Lazy:
        return objects.copy_initialize(self, declared_type, value)

    def force_value(self, lazy: Lazy) -> Value:
        """Return the value of `lazy` for the library, with an array decayed to a pointer.

        A specialization of MMA_Traits or Copy_Traits becomes its atom.
        """
        if (
            isinstance(payload := lazy.payload, Scope)
            and payload.kind == "array"
            and isinstance(array_type := payload.template_arguments[0].payload, ArrayType)
        ):
            return make_pointer_type(self, array_type.element)()
        value = super().force_value(lazy)
        return self.custom_atoms.find_atom(value.payload) or value

    def apply_name_type(self, name: ExternalName, type_info: TypeInfo, value: Value) -> Value:
        if name.path[0] in CUDA_BUILTINS:
            value = cast_integer(value, "u32")
        if has_width(type_info.name) or type_info.name in ("bool", UNKNOWN_SIGNEDNESS):
            return cast_integer(value, type_info.name)
        return (
            value.with_type(
                value.type._replace(const=type_info.const, reference=type_info.reference)
            )
            if type_info.const or type_info.reference
            else value
        )

    def evaluate_external_name(self, name: ExternalName, type_info: TypeInfo) -> Value:
        if (
            TRAITS_LAYOUT_PATTERN.fullmatch(name.path[-1])
            and is_library_path(name.path)
            and not (name.owner or name.is_unknown)
        ):
            arguments = [*map(to_static, self.force_all(name.template_arguments or ()))]
            if layout := find_traits_layout(name.path[-1], [item.payload for item in arguments]):
                return make_value(layout).inherit_notes(arguments)
        value, unqualified_name = (
            evaluate_value_trait(self, name) or self.library.evaluate_name(name),
            name.path[-1],
        )
        if (
            unqualified_name in ("Int", "value")
            or unqualified_name.endswith("_v")
            or re.match("Num|k[A-Z]", unqualified_name)
        ):
            is_size = unqualified_name == "tuple_size_v" or re.search(
                r"tuple_size$", str(name.owner and name.owner.payload)
            )
            value = (
                value.with_type(
                    "u64" if is_size else "" if unqualified_name == "Int" else value.type.name
                )
                if isinstance(value.payload, int)
                else value
            )
            value = value if unqualified_name == "Int" else to_dynamic(value)
        return self.apply_name_type(name, type_info, value)

    # Name lookup

    def find_variable(self, scope: Scope, name: str) -> Variable | None:
        declaration = lookup_unqualified(scope, name)
        return declaration[1] if declaration else None

    def get_target_variable(self, scope: Scope, name: str) -> Variable:
        return self.find_variable(scope, name) or self.bind_variable(scope, name, None)

    def declare_members(self, body: Sequence[Statement], scope: Scope) -> None:
        struct_templates.declare_members(self, body, scope)

    def lookup_name(self, name: str, scope: Scope) -> Lazy:
        return self._resolve_trivial_name(super().lookup_name(name, scope))

    def _resolve_trivial_name(self, lazy: Lazy) -> Lazy:
        """Return `lazy` resolved immediately, where that is cheap.

        A non-template struct becomes its only instance. An overridden name, `nullptr`, a static
        integer such as `_4` and an element type become values.
        """
        payload = lazy.payload
        if (
            isinstance(payload, OverloadSet)
            and payload.structs
            and not payload.first_definition.template_parameters
            and payload.first_definition.specialization_arguments is None
        ):
            return struct_templates.instantiate_template(self, payload, ()).with_lvalue(lazy.lvalue)
        if (
            not isinstance(payload, ExternalName)
            or not payload.is_bare
            or payload.is_unknown
            or lazy.lvalue
            or not payload.path
        ):
            return lazy
        if str(payload) in self.overrides and payload.path[0] not in CUDA_BUILTINS:
            return self.overrides[str(payload)].resolve_declaration()
        if payload.path in (("nullptr",), ("NULL",)):
            return Lazy.from_outcome(make_pointer(None))
        if re.fullmatch(r"(cute\.)?_\d+", str(payload)):
            return Lazy.from_outcome(self.library.evaluate_name(payload))
        return (
            Lazy.from_outcome(element_type)
            if (element_type := find_element_type(payload))
            else lazy
        )

    def get_member(self, owner: Lazy, name: str, scope: Scope) -> Lazy:
        payload = owner.payload
        if isinstance(payload, Scope) and payload.kind != "array":
            return self._resolve_trivial_name(self._get_scope_member(owner, payload, name))
        if (
            isinstance(payload, ExternalName)
            and name == "type"
            and (trait_type := apply_type_transformation(self, payload, is_type_member=True))
        ):
            return trait_type
        return attach_subobject_lvalue(
            self, owner, self._resolve_trivial_name(self.get_external_member(owner, name))
        )

    def _get_scope_member(self, owner: Lazy, owner_scope: Scope, name: str) -> Lazy:
        """Return the member `name` of the object, struct or namespace `owner_scope`.

        A method is bound to `owner`. An undeclared member comes from a library base class, or else
        is an `ExternalName`.
        """
        if owner_scope.is_object and name in owner_scope.variables:
            return self.read_variable(owner_scope.variables[name])
        lookup_scope = (
            owner_scope.parent if owner_scope.is_object and owner_scope.parent else owner_scope
        )
        if (
            lookup_scope.struct
            and lookup_scope.struct.template_parameters
            and name in self.global_scope.traits
        ):
            raise LayoutError(f"unsupported specialization of {name} outside its struct")
        if variable := lookup_qualified(lookup_scope, name):
            member = self.read_variable(variable)
            is_method = (
                isinstance(overload_set := member.payload, OverloadSet)
                and overload_set.functions
                and owner_scope.is_object
            )
            return make_ready(replace(overload_set, receiver=owner)) if is_method else member  # type: ignore[type-var]
        if not lookup_scope.struct:
            is_cute = is_cute_name(name) and any(
                namespace.is_cute for _, namespace in lookup_scope.using_directives
            )
            return make_ready(ExternalName((name,) if is_cute else (*lookup_scope.path, name)))
        for base in (
            resolve_if_deferred(declared_base)
            for struct in iter_class_hierarchy(lookup_scope)
            for declared_base in struct.bases
        ):
            if not isinstance(base.payload, Scope):
                return self.get_member(base, name, lookup_scope)
        return copy_with_aliases(
            make_ready(
                ExternalName((*lookup_scope.path[-1:], name), is_unknown=not lookup_scope.is_cute)
            ),
            [owner],
        )

    def evaluate_template_instance(self, expression: TemplateId, scope: Scope) -> Lazy:
        template = self.evaluate_expression(expression.template, scope)
        payload, arguments = (
            template.payload,
            tuple(self.evaluate_operands(expression.arguments, scope)),
        )
        payload = payload.overload_set if isinstance(payload, Scope) else payload
        if is_traits_template(payload):  # the injected class name within a specialization
            payload = ExternalName((str(payload),))
        if isinstance(payload, ExternalName):
            if payload.path[-1] in TRAITS_TEMPLATES and (
                traits := self.custom_atoms.find_specialization(payload.path[-1], arguments)
            ):
                return traits
            arguments = self._convert_operation(payload, arguments)
            name = replace(payload, template_arguments=arguments)
            result = apply_type_transformation(self, name) or copy_with_aliases(
                make_ready(name), [template]
            )
            if name.path[-1:] == ("Int",) and all(
                isinstance(argument.payload, int) for argument in arguments
            ):
                return Lazy.from_outcome(self.force_value(result))
            result.may_be_layout |= bool(LAYOUT_NAME_PATTERN.search(name.path[-1]))
            return result
        if not isinstance(payload, OverloadSet):
            self.force_value(template)
            raise LayoutError(f"{str(payload)[:60]} is not a template")
        if payload.functions:
            return make_ready(replace(payload, template_arguments=arguments))
        return struct_templates.instantiate_template(self, payload, arguments).with_lvalue(
            template.lvalue if payload.structs else None
        )

    def _convert_operation(self, name: ExternalName, arguments: Sequence[Lazy]) -> tuple[Lazy, ...]:
        """Return the `arguments` of `name`, with a user-defined operation replaced by its atom."""
        if not arguments or not name.is_bare or name.path[-1] not in TRAITS_BY_CONSUMER:
            return tuple(arguments)
        return self.custom_atoms.convert_operation(name.path[-1], arguments[0]), *arguments[1:]

    # Variables

    def execute_definition(self, statement: DefinitionStatement, scope: Scope) -> Lazy:
        if struct_templates.is_definition(statement) or statement.kind == "out_of_line":
            self.declare_members([statement], scope)
            overload_set = scope.members[statement].payload if statement in scope.members else None
            if (
                isinstance(overload_set, OverloadSet)
                and statement.value in overload_set.definition_scopes
            ):
                self.executors[-1].trace.definitions.append((overload_set, statement.value))
            return make_ready(None)
        if statement.kind in ("type", "declared", "assignment") and statement.value:
            value = self.evaluate_expression(statement.value, scope)
            if statement.kind == "assignment":
                return value
            variable = self.bind_variable(
                scope, statement.name, value.with_lvalue(None), is_constant=True
            )
            is_external_alias = (
                isinstance(value.payload, ExternalName) and statement.kind == "declared"
            )
            variable.value, variable.is_type = (
                self.get_override_or_unknown(variable)
                if variable.override
                else value.with_lvalue(None)
                if is_external_alias
                else self.attach_name(value.with_lvalue(None), statement.name),
                True,
            )
        else:
            variable = scope.variables[statement.name] = self._define_variable(statement, scope)
            scope.qualifiers[statement.name] = TypeInfo(
                const=statement.is_constant, reference=bool(statement.reference)
            )
        return self.read_variable(variable)

    def _define_variable(self, statement: DefinitionStatement, scope: Scope) -> Variable:
        """Return the variable that `statement` defines in `scope`, with its initial value."""
        declared_type = self.evaluate_expression(statement.type, scope) if statement.type else AUTO
        is_array = isinstance(declared_type.payload, ArrayType | Pointer)
        is_shared_mutable = statement.kind == "field" or (
            statement.kind == "static"
            and not statement.is_constant
            and (is_array or statement.name in collect_modifiable_names(self.statements))
        )
        declared = Parameter(
            statement.name,
            reference=statement.reference,
            is_constant=statement.is_constant or statement.kind == "static" or is_shared_mutable,
        )
        value, is_converted = (
            self._evaluate_initializer(statement, declared_type, scope)
            if statement.kind != "field"
            else (None, False)
        )
        if is_shared_mutable:  # other calls or threads may have modified it
            self.mark_escaped(filter(None, [value]))
            value = (
                declared_type.with_lvalue(None)
                if isinstance(declared_type.payload, Scope) and declared_type.payload.struct
                else None
            )
            value = value or (
                default_initialize(self, declared_type, statement.name)
                if not declared_type.is_ready
                or (
                    isinstance(declared_type.payload, ExternalName)
                    and declared_type.payload.template_arguments
                )
                else None
            )
        if value and getattr(declared_type.payload, "path", ("",))[-1] in VECTOR_TYPES:
            value, is_converted = self._allocate_vector(statement, value, scope), True
        if override := self.find_override(scope, statement.name):
            variable = overloads.declare_variable(
                self,
                scope,
                declared._replace(reference=""),
                declared_type,
                value,
                is_converted=is_converted,
            )
            variable.value = self.attach_name(
                variable.converter(override()) if variable.converter else override(), statement.name
            )
            return variable
        return overloads.declare_variable(
            self, scope, declared, declared_type, value, is_converted=is_converted
        )

    def _allocate_vector(self, statement: DefinitionStatement, value: Lazy, scope: Scope) -> Lazy:
        """Return the vector that `statement` defines, as a pointer that records its allocation
        size.

        Return `value` if the initializer specifies no size.
        """
        size_expression = statement.value
        if (
            isinstance(size_expression, OperatorExpression)
            and size_expression.symbol == "parentheses"
        ):
            size_expression = next(iter(size_expression.operands), None)
        if size_expression is None or getattr(size_expression, "symbol", "") == "braces":
            return value
        with self.journal.isolate_writes():
            element_count = self.evaluate_expression(size_expression, scope)
        vector_type = self.evaluate_expression(cast(Expression, statement.type), scope)

        def compute_pointer(pointer: Value) -> Value:
            dtype = getattr(pointer.payload, "dtype", None)
            return (
                mark_allocation(self, pointer, statement.name, element_count, dtype.bits)
                if dtype
                else pointer
            )

        return self.defer_call(compute_pointer, vector_type)

    def _evaluate_initializer(
        self, statement: DefinitionStatement, declared_type: Lazy, scope: Scope
    ) -> tuple[Lazy | None, bool]:
        """Return the initial value of `statement`, and whether it already has `declared_type`.

        The value is None if it is unknown.
        """
        initializer = statement.value
        symbol = initializer.symbol if isinstance(initializer, OperatorExpression) else ""
        if initializer is None:
            return default_initialize(self, declared_type, statement.name), True
        if symbol == "uninitialized":
            is_pointer = (
                getattr(statement.type, "symbol", "") == "array" and not declared_type.is_ready
            )
            return declared_type.with_lvalue(None) if is_pointer else None, True
        value = self.evaluate_expression(initializer, scope)
        if symbol not in ("braces", "parentheses") or not isinstance(
            initializer_list := value.payload, ItemSequence
        ):
            return value, False
        if statement.reference and len(initializer_list.items) == 1:
            return initializer_list.items[0], False
        value = direct_initialize(
            self,
            declared_type,
            initializer_list.items,
            statement.name,
            is_braced=symbol == "braces",
            designators=initializer_list.keys,
        )
        is_unknown_type = (
            isinstance(declared_type.payload, ExternalName)
            and declared_type.payload.is_bare
            and not objects.is_deduced(declared_type)
            and not is_cute_name(declared_type.payload.path[-1])
        )
        return None if is_unknown_type and not is_object(value.payload) else value, True

    def get_override_or_unknown(self, variable: Variable, cause: str = "") -> Lazy:
        value = super().get_override_or_unknown(variable, cause)
        return variable.converter(value) if variable.converter and not variable.override else value

    def read_variable(self, variable: Variable) -> Lazy:
        """Return the value of `variable`, as an lvalue.

        A part of a modified variable is read again. The value is unknown if uninterpreted code may
        hold a reference to `variable`, unless it is assumed to be immutable.
        """
        if isinstance(variable, VariablePart) and any(
            container.value is not old_value
            for container, old_value in zip(variable.variables, variable.snapshot, strict=True)
        ):
            if variable.index is not None:
                return access_element(
                    self, self.read_variable(variable.containers[0]), variable.index
                )
            return self.get_override_or_unknown(variable, "its referent was modified").with_lvalue(
                variable
            )
        value = super().read_variable(variable)
        guards = (
            referent.escape_guard.value
            for referent in get_mutable_variables(variable)
            if referent.escape_guard
        )
        volatile_guard = next((guard for guard in guards if guard.is_volatile), None)
        if (
            volatile_guard is None
            or isinstance(value.payload, EAGER_TYPES)
            or (isinstance(value.payload, ExternalName) and value.payload.is_unknown)
        ):
            return value
        unknown_value = self.get_override_or_unknown(variable, cast(str, volatile_guard.payload))
        if value.is_ready and not isinstance(value.payload, ExternalName):
            return (
                value
                if isinstance(value.compute_outcome(), LayoutError)
                or _is_assumed_immutable(value.payload)
                else unknown_value.with_lvalue(variable)
            )
        return value.derive_deferred(
            lambda: (
                forced
                if _is_assumed_immutable((forced := self.force_value(value)).payload)
                else self.force_value(unknown_value)
            )
        ).with_lvalue(variable)

    def apply_opaque_call(self, callee: Lazy, arguments: Sequence[Lazy]) -> None:
        """Mark `callee` and `arguments` as escaped, and guard the variables among `arguments`.

        Any parameter may be a reference, and the callee may retain it.
        """
        self.mark_escaped([callee, *arguments])
        worklist = [*arguments]
        for argument in worklist:
            worklist += argument.payload.items if isinstance(argument.payload, ItemSequence) else ()
            for variable in get_mutable_variables(argument.lvalue):
                variable.escape_guard = variable.escape_guard or Variable(
                    "$lent", UNBOUND, variable.created_time
                )
                self.mark_volatile(
                    variable.escape_guard, self.current_cause, make_ready(self.current_cause)
                )

    def invalidate_name(self, scope: Scope, name: str) -> None:
        variable = self.find_variable(scope, name)
        if variable is None or variable.is_constant:
            self.bind_variable(
                scope,
                name,
                Lazy.from_outcome(
                    LayoutError(
                        f"{name} is defined by unsupported code on line {self.current_span.line}"
                    )
                ),
            )
        else:
            self.mark_escaped([variable.value])
            self.invalidate_variable(variable, self.current_cause)

    def evaluate_assignment(self, expression: Assignment, scope: Scope) -> Lazy:
        value, target_expression = (
            self.evaluate_expression(expression.value, scope),
            expression.target,
        )
        is_top_level = not any(enclosing.function for enclosing in scope.iter_enclosing())
        if (
            isinstance(target_expression, Identifier)
            and is_top_level
            and not self.find_variable(scope, target_expression.text)
        ):
            self.bind_variable(scope, target_expression.text, None)
        target = self.evaluate_expression(target_expression, scope)
        if expression.symbol:
            if get_mutable_variables(target.lvalue) and not target.may_be_layout:
                # otherwise a loop would build a long chain of deferred values
                target.compute_outcome()
            value = apply_cpp_operator(self, expression.symbol, [target, value])
        self._store_value(target, value)
        if expression.is_postfix:
            return target.with_lvalue(None)
        return (
            self.read_variable(target.lvalue)
            if target.lvalue and not target.lvalue.is_constant
            else value.with_lvalue(None)
        )

    def _store_value(self, target: Lazy, value: Lazy) -> None:
        """Assign `value` to `target`: a variable, a part of one, an object or a `tie`."""
        payload, lvalue = target.payload, target.lvalue
        if isinstance(payload, ItemSequence):  # the result of `tie`
            for element_target, item in [
                (element, access_element(self, value, index).with_lvalue(None))
                for index, element in enumerate(payload.items)
            ]:
                self._store_value(element_target, item)
        elif (
            isinstance(payload, Scope)
            and payload.is_object
            and not ("decays" in payload.traits and lvalue)
        ):
            self._store_object(payload, self.convert_to_type(infer_type(self, target), value))
        elif lvalue is None or isinstance(lvalue, VariablePart):
            self.mark_escaped([target, value])
            if lvalue:
                self._store_part(lvalue, value)
        else:
            self.assign_variable(
                lvalue,
                self.attach_name(
                    lvalue.converter(value) if lvalue.converter else copy_value(self, value),
                    lvalue.name,
                ),
            )

    def _store_object(self, instance: Scope, value: Lazy) -> None:
        """Assign `value` to `instance` field by field, so that references to them stay valid."""
        source = value.payload
        for key, variable in [field for field in instance.variables.items() if field[0] != "$open"]:
            new_value = (
                self.read_variable(source.variables[key])
                if isinstance(source, Scope) and source.is_object and key in source.variables
                else None
            )
            if is_object(subobject := variable.value.payload) and key not in instance.qualifiers:
                self._store_object(subobject, new_value or value)
            elif new_value:
                self.assign_variable(variable, new_value)
            else:
                self.invalidate_variable(variable, self.current_cause, [value])

    def _store_part(self, part: VariablePart, value: Lazy) -> None:
        """Assign `value` to the tuple element `part`, or invalidate it if its index is unknown."""

        def replace_element(tuple_value: Value, new_value: Value) -> Value:
            items = get_tuple_items(tuple_value) if isinstance(tuple_value.payload, tuple) else []
            if part.index is None or part.index >= len(items):
                raise LayoutError(f"unsupported assignment to a component of {part.name}")
            items[part.index] = convert_value(get_value_type(items[part.index]), new_value)
            return make_tuple_value(items)

        if part.index is None:
            self.invalidate_variable(part, self.current_cause)
        else:
            container = self.read_variable(part.containers[0])
            self._store_value(
                container,
                copy_with_aliases(self.defer_call(replace_element, container, value), [container]),
            )

    def merge_branch_values(self, values: Sequence[Lazy], condition_error: LayoutError) -> Lazy:
        """Return the merged `values` of a `?:`, as an lvalue for any of their variables."""
        result = super().merge_branch_values(values, condition_error).with_lvalue(None)
        lvalues = tuple(
            value.lvalue for value in values if value.lvalue and get_mutable_variables(value.lvalue)
        )
        return (
            result.with_lvalue(
                VariablePart("$either", result, self.journal.advance_time(), containers=lvalues)
            )
            if lvalues
            else result
        )

    def iter_items(self, lazy: Lazy) -> Iterator[Lazy]:
        if isinstance(payload := lazy.payload, Scope) and payload.kind == "array":
            return map(self.read_variable, get_field_variables(payload))
        if not isinstance(payload, ItemSequence):
            raise LayoutError("iteration is supported only over arrays and braced lists")
        return (item.with_lvalue(None) for item in payload.items)

    # Expressions

    def evaluate_operands(
        self, expressions: Sequence[Expression], scope: Scope, *, is_sequenced: bool = False
    ) -> list[Lazy]:
        """Evaluate `expressions`, expanding parameter packs.

        Unless they are sequenced, C++ leaves their order unspecified, so all values are unknown if
        the order matters. If the length of a pack is unknown, raise `LayoutError` after evaluating
        the others.
        """
        values, checkpoints, failure = list[Lazy](), [self.journal.create_checkpoint()], None
        for expression in expressions:
            if not isinstance(expression, OperatorExpression) or expression.symbol != "...":
                values.append(self.evaluate_expression(expression, scope))
            else:
                try:
                    values += [
                        self.evaluate_expression(expression.operands[0], element_scope)
                        for element_scope in create_expansion_scopes(
                            self, expression.operands[0], scope
                        )
                    ]
                except LayoutError as error:
                    failure = error
            checkpoints.append(self.journal.create_checkpoint())
        if failure:
            self.apply_opaque_call(make_ready(None), values)
            raise failure
        if len(values) > 1 and not is_sequenced and self.journal.has_order_dependence(checkpoints):
            cause = f"operand evaluation order on line {self.current_span.line} is unspecified"
            self.invalidate_writes(checkpoints[0], cause)
            return [
                copy_with_aliases(Lazy.from_outcome(LayoutError(cause)), [value]).with_lvalue(
                    value.lvalue
                )
                for value in values
            ]
        return values

    def evaluate_operator(self, expression: OperatorExpression, scope: Scope) -> Lazy:
        symbol = expression.symbol
        if symbol in UNEVALUATED_OPERAND_HANDLERS:
            return UNEVALUATED_OPERAND_HANDLERS[symbol](self, expression.operands, scope)
        operands = self.evaluate_operands(
            expression.operands, scope, is_sequenced=symbol in _SEQUENCED_OPERATORS
        )
        if (symbol == "[]" and len(operands) != 2) or symbol in ("...", "uninitialized"):
            raise LayoutError("unsupported subscript, pack expansion or operator")
        try:
            return (
                EVALUATED_OPERAND_HANDLERS[symbol](self, *operands)
                if symbol in EVALUATED_OPERAND_HANDLERS
                else apply_cpp_operator(self, symbol, operands)
            )
        except LayoutError:
            self.mark_escaped(operands)
            raise

    # Functions

    def evaluate_definition(self, definition: Definition, scope: Scope) -> Lazy:
        """Return the closure of the lambda `definition`, with copies of the variables that it
        captures.
        """
        assert isinstance(definition, FunctionDefinition)
        captures, closure_scope = definition.captures, self.create_scope(scope, "block")
        capture_statements = [*captures.explicit]
        for name in (
            sorted(
                collect_unqualified_names(definition)
                - captures.by_reference
                - {capture.name for capture in capture_statements}
            )
            if captures.is_default_copy
            else ()
        ):
            declaring_scope, variable = lookup_unqualified(scope, name) or (None, None)
            if (
                declaring_scope
                and variable
                and declaring_scope.kind in ("function", "block", "namespace")
                and get_mutable_variables(variable)
            ):
                capture_statements.append(
                    DefinitionStatement(name, Identifier(name), definition.span)
                )
        values = [
            self.evaluate_expression(capture.value, scope)
            for capture in capture_statements
            if capture.value
        ]
        for capture, value in zip(capture_statements, values, strict=True):
            declared = Parameter(
                capture.name, reference=capture.reference, is_constant=not capture.reference
            )
            is_array = isinstance(value.payload, Scope) and value.payload.path[-1:] == (
                capture.name,
            )
            value = (
                value
                if capture.reference
                else copy_value(self, value, capture.name, is_field=is_array)
            )
            variable = closure_scope.variables[capture.name] = overloads.declare_variable(
                self, closure_scope, declared, AUTO, value, is_converted=True
            )
            if (
                captures.is_mutable
                and not capture.reference
                and capture.name in collect_modifiable_names(definition.body)
            ):
                self.mark_escaped([variable.value])  # each copy of the closure has its own
                variable.value = self.get_override_or_unknown(
                    variable, f"modified by the lambda on line {definition.span.line}"
                )
        closure_scope.visibility_cutoff = self.journal.time
        overload_set = OverloadSet({definition: closure_scope}, self.journal.advance_time())
        self.executors[-1].trace.definitions.append((overload_set, definition))
        return make_ready(overload_set)

    def create_frame(
        self,
        overload_set: OverloadSet,
        function: FunctionDefinition,
        arguments: Sequence[Lazy],
        keywords: KeywordArguments,
    ) -> Scope:
        return overloads.create_call_frame(self, overload_set, function, arguments)

    def dispatch_call(
        self, callee: Lazy, arguments: Sequence[Lazy], keywords: KeywordArguments, scope: Scope
    ) -> Lazy:
        payload = callee.payload
        if isinstance(payload, VariableAddress):
            return self.dispatch_call(
                self.read_variable(payload.variable), arguments, keywords, scope
            )
        if isinstance(payload, OverloadSet) and payload.functions:
            return self._call_user_function(payload, arguments, scope, keywords)
        is_type = isinstance(payload, DType | OverloadSet) or bool(
            callee.lvalue and callee.lvalue.is_type
        )
        if (
            isinstance(payload, Scope)
            and not is_type
            and "operator()"
            in {
                member_name
                for ancestor in iter_class_hierarchy(
                    payload.parent if payload.is_object and payload.parent else payload
                )
                for member_name in ancestor.variables
            }
        ):
            return self.dispatch_call(
                self.get_member(callee, "operator()", scope), arguments, (), scope
            )
        if isinstance(payload, ExternalName) and not payload.is_unknown:
            arguments = self._convert_operation(payload, arguments)
            return call_external_function(
                self,
                callee,
                [argument.with_lvalue(None) for argument in arguments] if keywords else arguments,
                scope,
            )
        if is_type:
            return direct_initialize(self, callee, arguments, is_braced=False)
        self.apply_call_if_opaque(
            callee,
            [argument.with_lvalue(None) for argument in arguments] if keywords else arguments,
        )
        self.mark_escaped([callee])
        return copy_with_aliases(Lazy(partial(self._call_cute_value, callee, arguments)), [callee])

    def _call_cute_value(self, callee: Lazy, arguments: Sequence[Lazy]) -> Value:
        """Return the result of calling the layout or tensor `callee` at the coordinate `arguments`.

        With no arguments, an integer or a static value evaluates to itself.
        """
        callee_value = self.force_callee(callee)
        if (not arguments and not is_dynamic(callee_value.payload)) or (
            not arguments and isinstance(callee_value.payload, int)
        ):
            return callee_value
        if not get_layout(callee_value.payload):
            raise NotLayoutError("cannot call a value that is not a function, a layout or a tensor")
        values = self.force_all(arguments)
        return apply_coordinate(
            self, callee_value, values[0] if len(values) == 1 else make_tuple_value(values)
        )

    def _call_user_function(
        self,
        overload_set: OverloadSet,
        arguments: Sequence[Lazy],
        scope: Scope,
        configuration: KeywordArguments,
    ) -> Lazy:
        """Resolve and interpret a call of `overload_set`, which the program defines.

        A call with a `configuration` is a kernel launch. If no overload fits, CuTe's function of
        the same name is called. A function that has no body, or that can be postponed, is treated
        as uninterpreted code.
        """
        name = str(overload_set)
        if (
            overload_set.receiver is None
            and (this := self.find_variable(scope, "this"))
            and isinstance(address := this.value.payload, VariableAddress)
            and any(
                definition_scope.parent and definition_scope.parent.struct
                for definition_scope in overload_set.definition_scopes.values()
            )
        ):
            overload_set = replace(overload_set, receiver=self.read_variable(address.variable))
        function = overloads.resolve_overload(self, overload_set, arguments, scope)
        if any(
            getattr(definition, "kind", "") == "virtual"
            for definition in _iter_same_name_methods(overload_set)
        ):
            raise LayoutError(f"cannot resolve the call of the virtual function {name}")
        if function is None:
            if not is_cute_name(name) or overload_set.receiver:
                raise LayoutError(f"no overload of {name} matches the call's arguments")
            return call_external_function(
                self,
                make_ready(ExternalName((name,), overload_set.template_arguments or None)),
                arguments,
                scope,
            )
        mutable_arguments = [
            argument
            for parameter, argument in overloads.pair_arguments(function, arguments)
            if parameter.reference and not parameter.is_constant
        ]
        launch = None
        if configuration:
            marked_arguments = [*map(mark_launch_argument, function.parameters, arguments)]
            arguments = [*marked_arguments, *arguments[len(marked_arguments) :]]
            launch = LaunchOperands(
                {key: copy_value(self, operand) for key, operand in configuration},
                [copy_value(self, argument) for argument in arguments],
                self.path_constraints,
            )
        callee_set = (
            replace(overload_set, template_arguments=())
            if function.specialization_arguments is not None
            else overload_set
        )
        is_declaration_only = function in overload_set.forward_declarations
        if is_declaration_only or self._can_postpone_call(
            overload_set, function, arguments, mutable_arguments
        ):
            execute_later = partial(
                self._execute_postponed_call,
                callee_set,
                function,
                [argument.with_lvalue(None) for argument in arguments],
                self.path_constraints,
            )
            if not is_declaration_only:
                self.record_call(
                    overload_set, function, execute_later, launch=launch, is_postponed=True
                )
            self.apply_opaque_call(make_ready(overload_set), mutable_arguments)
            self.mark_escaped(arguments)
            return Lazy.from_outcome(
                LayoutError(f"the return value of {name} is not defined in this file")
            )
        result = self.run_function(
            overload_set,
            function,
            self.create_nested_frame(callee_set, function, arguments),
            launch,
        )
        is_member = any(
            enclosing.struct
            for enclosing in overload_set.definition_scopes[function].iter_enclosing()
        )
        if (
            is_member
            or not is_cute_name(name)
            or isinstance(result.payload, EAGER_TYPES)
            or function.span.file == "<built in>"
        ):
            return result
        shadow_warning = make_warning(
            f"{name} resolves to the function on line {function.span.line}, "
            "not to CuTe's function of the same name"
        )
        return copy_with_aliases(
            self.defer_call(lambda value: value.with_notes(shadow_warning), result), [result]
        )

    def _execute_postponed_call(
        self,
        overload_set: OverloadSet,
        function: FunctionDefinition,
        arguments: Sequence[Lazy],
        constraints: Mapping[str, str],
    ) -> StatementExecutor:
        """Execute `function` under `constraints`, undo its writes and return its executor."""
        saved_constraints, self.path_constraints, self.step_count = (
            self.path_constraints,
            constraints,
            0,
        )
        try:
            with (
                self.journal.isolate_writes(),
                self.enter_frame(
                    self.create_nested_frame(overload_set, function, arguments)
                ) as executor,
            ):
                self.execute_function(executor, function)
        finally:
            self.path_constraints = saved_constraints
        return executor

    def _can_postpone_call(
        self,
        overload_set: OverloadSet,
        function: FunctionDefinition,
        arguments: Sequence[Lazy],
        mutable_arguments: Sequence[Lazy],
    ) -> bool:
        """Return whether `function` is a header's `void` function that can modify only untracked
        data.

        Interpreting such a call would take time and change no known value.
        """
        if (
            function.span.file == self.file
            or get_unqualified_name(function.return_type.type) != "void"
        ):
            return False
        references = frozenset[object]().union(
            *map(collect_references, [*arguments, *filter(None, [overload_set.receiver])])
        )
        if not all(
            isinstance(referent, Scope) and self.get_escape_flag(referent).value.is_volatile
            for referent in references
        ):
            return False
        may_rebase = "data" in collect_identifiers(function) or {
            parameter.name for parameter in function.parameters
        } & collect_assigned_names(function)
        return all(
            self.is_fully_unknown(argument)
            or not argument.lvalue
            or (argument.may_be_layout and not may_rebase)
            for argument in mutable_arguments
        )

    def execute_function(self, executor: StatementExecutor, function: FunctionDefinition) -> Lazy:
        """Execute the body of `function`, and return the result converted to its return type.

        A constructor first initializes the members of its object.
        """
        frame, this = executor.frame, self.find_variable(executor.frame, "this")
        struct = next((enclosing for enclosing in frame.iter_enclosing() if enclosing.struct), None)
        if (
            struct
            and struct.path[-1] == function.name
            and this
            and isinstance(address := this.value.payload, VariableAddress)
            and is_object(instance := address.variable.value.payload)
        ):
            objects.initialize_members(
                self,
                instance,
                struct,
                {},
                member_initializers=function.member_initializers,
                frame=frame,
            )
        # the return type cannot see locals
        signature_scope = replace(frame, variables=dict(frame.variables))
        result, return_type = executor.execute_body(function.body), function.return_type
        with self.journal.isolate_writes():
            result_type = (
                self.evaluate_expression(return_type.type, signature_scope)
                if return_type.type
                else AUTO
            )
        if (
            return_type.reference
            and (not return_type.is_constant or not isinstance(result_type.payload, DType))
        ) or str(result_type.payload) == "void":
            return result
        return self.convert_to_type(result_type, result)

    def run_with_unknown_arguments(self, overload_set: OverloadSet) -> None:
        """Mark the receiver of `overload_set` as escaped and, if it is a lambda, interpret it.

        Only a lambda can modify tracked variables that are not passed to it, because the variables
        that named functions share are already unknown.
        """
        self.mark_escaped(filter(None, [overload_set.receiver]))
        if not any(function.name for function in overload_set.functions):
            super().run_with_unknown_arguments(overload_set)

    def invalidate_effects(self, overload_set: OverloadSet, cause: str) -> None:
        self.mark_escaped(filter(None, [overload_set.receiver]), cause)
        for function in (candidate for candidate in overload_set.functions if not candidate.name):
            for name in collect_unqualified_names(function):
                if variable := self.find_variable(overload_set.definition_scopes[function], name):
                    self.mark_volatile(variable, cause)


def _iter_same_name_methods(overload_set: OverloadSet) -> Iterator[Definition]:
    """Yield the methods named like `overload_set`, in its struct and in the base classes."""
    structs_with_method = (
        definition_scope.parent
        for definition_scope in overload_set.definition_scopes.values()
        if definition_scope.parent and definition_scope.parent.kind == "struct"
    )
    for struct in (
        ancestor
        for owner in structs_with_method
        for ancestor in iter_class_hierarchy(owner)
        if str(overload_set) in ancestor.variables
    ):
        yield from getattr(
            struct.variables[str(overload_set)].value.payload, "definition_scopes", ()
        )


def _is_assumed_immutable(payload: object) -> bool:
    """Return whether `payload` is assumed to stay unchanged when a reference to it escapes.

    That is assumed for tensors, pointers and atoms. A static value cannot change.
    """
    return (
        isinstance(payload, Tensor | Pointer | Atom)
        or (isinstance(payload, OpaqueFloat) and payload.literal is None)
        or is_empty_type(payload)
        or (isinstance(payload, Layout) and not is_dynamic(payload))
    )
