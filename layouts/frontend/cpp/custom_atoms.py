"""Atoms built from a program's own specializations of MMA_Traits and Copy_Traits.

A specialization remains a struct, so member lookup and inheritance need no special case. When the
library receives one, it becomes a call of `define_mma_atom` or `define_copy_atom`.
"""

from __future__ import annotations

import contextlib
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

from layouts.atoms.atom import OPERAND_MODES, Atom, AtomOption, CopyAtom, MmaAtom
from layouts.atoms.custom_traits import InconsistentTraitsError
from layouts.core.dtypes import DType
from layouts.core.errors import LayoutError
from layouts.core.result import Result
from layouts.frontend.ast import (
    DefinitionStatement,
    Identifier,
    StructDefinition,
    TemplateId,
    get_unqualified_name,
)
from layouts.frontend.base_interpreter import BaseInterpreter
from layouts.frontend.cpp.name_lookup import (
    iter_class_hierarchy,
    lookup_qualified,
    resolve_if_deferred,
)
from layouts.frontend.cpp.struct_templates import defer_declaration, instantiate_template
from layouts.frontend.cpp.template_deduction import expand_packs
from layouts.frontend.cpp.traits_specializations import find_traits_template, is_traits_template
from layouts.frontend.interpreter.lazy_values import Lazy, make_ready
from layouts.frontend.interpreter.scopes import ExternalName, OverloadSet, Scope
from layouts.frontend.interpreter.statements import ExecutedStatement
from layouts.sheets.sheet_export import format_as_expression
from layouts.sheets.values import Value, make_call_node, make_value
from layouts.syntax import ast

# The library's templates and functions whose first argument may be an operation.
TRAITS_BY_CONSUMER = {
    "MMA_Atom": "MMA_Traits",
    "make_tiled_mma": "MMA_Traits",
    "MMA_Traits": "MMA_Traits",
    "Copy_Atom": "Copy_Traits",
    "Copy_Traits": "Copy_Traits",
}
# Each maps a keyword of the sheet's constructor to the member that supplies it.
_MMA_MEMBERS = {"shape_mnk": "Shape_MNK", "thr_id": "ThrID"}
_MMA_MEMBERS |= {f"{name.lower()}_layout": f"{name}Layout" for name in OPERAND_MODES}
_COPY_MEMBERS = {"thr_id": "ThrID"}
_COPY_MEMBERS |= {f"{name.lower()}_layout": f"{name}Layout" for name in ("Src", "Dst", "Ref")}
_DESCRIPTOR_STORAGES = {"smem_desc": "descriptor", "sparse_smem_desc": "sparse"}
_TMEM_STORAGES = {
    "Interleaved": "interleaved",
    "NonInterleaved": "non-interleaved",
    "Duplicated": "duplicated",
}


class InconsistentSpecializationError(InconsistentTraitsError):
    """An inconsistency, with the sheet `definition` that reproduces it."""

    definition: Value | None = None


def _get_struct(payload: object) -> Scope | None:
    """Return the struct that `payload` is, or is an object of, or None."""
    struct = payload.parent if isinstance(payload, Scope) and payload.kind == "object" else payload
    return struct if isinstance(struct, Scope) and struct.struct else None


def _make_string_node(text: str) -> ast.Node:
    return ast.String(0, text)


def define_specialized_atom(
    interpreter: BaseInterpreter, overload_set: OverloadSet, definition: object
) -> ExecutedStatement | None:
    """Return a statement that defines the atom of `definition` under its operation's name.

    Return None unless `definition` is an explicit specialization.
    """
    if not isinstance(definition, StructDefinition) or definition.template_parameters:
        return None
    arguments, scope = (
        definition.specialization_arguments,
        overload_set.definition_scopes[definition],
    )
    if not arguments:
        return None
    traits = TemplateId(Identifier(definition.name), arguments)
    statement = DefinitionStatement(
        get_unqualified_name(arguments[0]), traits, definition.span, kind="type"
    )
    value = defer_declaration(
        interpreter, scope, partial(interpreter.evaluate_expression, traits, scope)
    )
    return ExecutedStatement(statement, interpreter.global_scope, value)


@dataclass
class CustomAtomBuilder:
    """Selects the specializations of the program that `interpreter` runs, and builds the atoms."""

    interpreter: BaseInterpreter
    # interned by name and traits, so that an exported sheet defines each atom once
    _atoms: dict[tuple[str, object], Value] = field(default_factory=dict)
    _errors: dict[str, LayoutError] = field(default_factory=dict)  # likewise, by message

    def find_specialization(self, template_name: str, arguments: Sequence[Lazy]) -> Lazy | None:
        """Return the struct `template_name<arguments>` if the program defines it, else None."""
        overload_set = find_traits_template(self.interpreter, template_name)
        if (
            overload_set is None
            or not arguments
            or getattr(arguments[0].payload, "is_unknown", False)
        ):
            return None
        instance = instantiate_template(self.interpreter, overload_set, arguments)
        struct = _get_struct(instance.payload)
        return None if not struct or struct.struct is overload_set.first_definition else instance

    def convert_operation(self, consumer_name: str, operation: Lazy) -> Lazy:
        """Return the first argument `operation` of `consumer_name`, as an atom if it is custom.

        The lookup is deferred, because an alias may precede the specialization that it uses.
        """
        template_name, struct = TRAITS_BY_CONSUMER[consumer_name], _get_struct(operation.payload)
        if (struct and is_traits_template(struct.overload_set)) or not (
            struct or find_traits_template(self.interpreter, template_name)
        ):
            return operation

        def compute_atom() -> Value:
            operation_type = make_ready(struct) if struct else operation
            traits = self.find_specialization(template_name, [operation_type])
            if struct and traits is None:
                raise LayoutError(
                    f"no specialization of {template_name} matches "
                    f"{self._format_type(operation_type)}"
                )
            return self.interpreter.force_value(traits or operation)

        return operation.derive_deferred(compute_atom)

    def find_atom(self, payload: object) -> Value | None:
        """Return the atom of `payload` if it is a specialization or an object of one, else None."""
        traits = _get_struct(payload)
        if traits is None or not is_traits_template(traits.overload_set):
            return None
        operation, *other_arguments = expand_packs(traits.template_arguments)
        name = self._format_type(operation)
        if other_arguments:
            name = self._format_type(make_ready(traits))
        base_atom = self._find_library_base(traits)
        if traits.path[-1] == "MMA_Traits":
            constructor, arguments = "define_mma_atom", self._read_mma(name, traits, base_atom)
        else:
            constructor, arguments = "define_copy_atom", self._read_copy(name, traits, base_atom)
        node = make_call_node(constructor, _make_string_node(name), **arguments)
        variable_name = re.sub(r"\W+", "_", name).strip("_")
        try:
            atom = self.interpreter.evaluate_node(node).with_name(variable_name)
        except InconsistentTraitsError as cause:
            error = InconsistentSpecializationError(name, cause.reason)
            error.definition = Value(Result(None), node).with_name(variable_name)
            raise self._errors.setdefault(error.message, error) from None
        return self._atoms.setdefault((name, atom.payload), atom)

    def _format_type(self, cpp_type: Lazy) -> str:
        """Return the C++ spelling of the type or template argument `cpp_type`."""
        payload, arguments = cpp_type.payload, list[Lazy]()
        if isinstance(payload, Scope):
            path, arguments = payload.path, expand_packs(payload.template_arguments)
        elif isinstance(payload, ExternalName) and not (payload.owner or payload.is_unknown):
            path, arguments = payload.path, [*(payload.template_arguments or ())]
        else:
            value = self.interpreter.force_value(cpp_type)
            if isinstance(value.payload, int):
                return str(int(value.payload))
            return format_as_expression(value).replace(".", "::").replace('"', "")
        name = "::".join(path).removeprefix("cute::")
        return f"{name}<{', '.join(map(self._format_type, arguments))}>" if arguments else name

    def _find_library_base(self, traits: Scope) -> Atom | None:
        """Return the built-in atom whose traits `traits` inherits, or None."""
        for struct in iter_class_hierarchy(traits):
            for base in map(resolve_if_deferred, struct.bases):
                if not isinstance(base.payload, Scope):
                    payload = self.interpreter.force_value(base).payload
                    return payload if isinstance(payload, Atom) else None
        return None

    def _read_members(
        self, name: str, traits: Scope, base_atom: Atom | None, members: dict[str, str]
    ) -> dict[str, Value | ast.Node]:
        """Return the value in `traits` of each of `members`, by its keyword."""
        self._require_members(name, traits, base_atom, [*members.values()])
        values = self.interpreter.force_all(
            self.interpreter.get_member(make_ready(traits), member, traits)
            for member in members.values()
        )
        return dict(zip(members, values, strict=True))

    def _require_members(
        self, name: str, traits: Scope, base_atom: Atom | None, members: Sequence[str]
    ) -> None:
        missing = [member for member in members if not lookup_qualified(traits, member)]
        if missing and not base_atom:
            raise InconsistentSpecializationError(
                name, f"{traits.path[-1]} does not define {', '.join(missing)}"
            )

    def _evaluate_alias(self, traits: Scope, member: str) -> Lazy | None:
        """Return the unforced type that the alias `member` of `traits` names, or None."""
        for struct in iter_class_hierarchy(traits):
            for statement in struct.members:
                if (
                    isinstance(statement, DefinitionStatement)
                    and statement.name == member
                    and statement.value
                ):
                    with self.interpreter.isolate_effects(), self.interpreter.enter_frame(struct):
                        return self.interpreter.evaluate_expression(statement.value, struct)
        return None

    def _find_dtype(self, cpp_type: Lazy) -> Value | None:
        """Return the element type `cpp_type`, or None if it is not a known element type."""
        payload = cpp_type.payload
        if isinstance(payload, ExternalName) and payload.path[-1] == "sparse_elem":
            cpp_type = (cpp_type, *(payload.template_arguments or ()))[-1]
        with contextlib.suppress(LayoutError):
            value = self.interpreter.force_value(cpp_type)
            return value if isinstance(value.payload, DType) else None
        return None

    def _format_fragment(self, name: str, member: str, fragment_type: Lazy) -> str:
        """Return the constructor's argument for `fragment_type`, the traits' `member`."""
        if dtype := self._find_dtype(fragment_type):
            return str(dtype.payload)
        if isinstance(template := fragment_type.payload, ExternalName):
            template_name, arguments = template.path[-1], template.template_arguments or ()
            if template_name in _DESCRIPTOR_STORAGES and arguments:
                major = self.interpreter.force_value(arguments[0]).payload
                if isinstance(major, AtomOption):
                    return f"{_DESCRIPTOR_STORAGES[template_name]} {major.major}"
            if template_name in ("tmem_frg_1sm", "tmem_frg_2sm"):
                mode = self._format_type(arguments[2]) if len(arguments) > 2 else "Interleaved"
                if storage := _TMEM_STORAGES.get(mode.rpartition("::")[2]):
                    return storage
        raise LayoutError(
            f"unsupported {member} in the traits of {name}; it must be an element type, smem_desc, "
            "sparse_smem_desc, tmem_frg_1sm or tmem_frg_2sm"
        )

    def _read_mma(
        self, name: str, traits: Scope, base_atom: Atom | None
    ) -> dict[str, Value | ast.Node]:
        """Return the keyword arguments of `define_mma_atom` for `traits`."""
        type_members = [f"ValType{operand_name}" for operand_name in "ABCD"]
        self._require_members(name, traits, base_atom, [*_MMA_MEMBERS.values(), *type_members])
        arguments = self._read_members(name, traits, base_atom, _MMA_MEMBERS)
        for member in type_members:
            value_type = self._evaluate_alias(traits, member) or self.interpreter.get_member(
                make_ready(traits), member, traits
            )
            if dtype := self._find_dtype(value_type):
                arguments[f"{member[-1].lower()}_dtype"] = make_value(dtype.payload)
        for operand_name in OPERAND_MODES:
            member, fragment = f"FrgType{operand_name}", "registers"
            if fragment_type := self._evaluate_alias(traits, member):
                fragment = self._format_fragment(name, member, fragment_type)
            elif isinstance(base_atom, MmaAtom):
                operand = base_atom.get_operand_traits(operand_name)
                has_major = operand.major and operand.storage in _DESCRIPTOR_STORAGES.values()
                fragment = f"{operand.storage} {operand.major}" if has_major else operand.storage
            if fragment != "registers":
                arguments[f"{operand_name.lower()}_fragment"] = _make_string_node(fragment)
        return arguments

    def _read_copy(
        self, name: str, traits: Scope, base_atom: Atom | None
    ) -> dict[str, Value | ast.Node]:
        """Return the keyword arguments of `define_copy_atom` for `traits`."""
        base_traits = base_atom.traits if isinstance(base_atom, CopyAtom) else None
        has_val_id = lookup_qualified(traits, "ValID") or (base_traits and base_traits.tmem_layout)
        members = _COPY_MEMBERS | ({"val_id": "ValID"} if has_val_id else {})
        arguments = self._read_members(name, traits, base_atom, members)
        operation = _get_struct(expand_packs(traits.template_arguments)[0].payload)
        opcodes = (
            struct.struct.opcode
            for struct in (iter_class_hierarchy(operation) if operation else ())
            if struct.struct and struct.struct.opcode
        )
        instruction = ""
        if opcode := next(opcodes, ""):
            known_match = re.match(r"cp\.async\.c[ag]|(ld|st)matrix", opcode)
            is_ordinary = re.match(r"(ld|st)\.", opcode)
            instruction = known_match[0] if known_match else "" if is_ordinary else "other"
        elif base_traits and not any(
            lookup_qualified(traits, member) for member in ("SrcLayout", "DstLayout")
        ):
            instruction = base_traits.instruction if base_traits.has_cost_model else "other"
        if instruction and not has_val_id:
            arguments["instruction"] = _make_string_node(instruction)
        return arguments
