"""Compile every atom in CUTLASS's headers and compare its traits with the library's.

`make atoms` runs this on the headers under `$CUTLASS/include`, or else on the packaged ones.
"""

import itertools
import re
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import layouts
from tests.oracles.cpp import CPP_SKIP_REASON, CUTLASS_INCLUDE, run_cpp

PROGRAM_TEMPLATE = r"""
#define CUTE_SM90_EXTENDED_MMA_SHAPES_ENABLED
#include <cute/tensor.hpp>
%s
using namespace cute;
template <class L> void print_field(L layout) { print("|"); print(layout); }
template <class Op> void print_mma(const char* name) {
  using T = MMA_Traits<Op>;
  print(name);
  print_field(typename T::ThrID{}); print_field(typename T::ALayout{});
  print_field(typename T::BLayout{}); print_field(typename T::CLayout{});
  print_field(typename T::Shape_MNK{});
  print_field(sizeof_bits_v<typename T::ValTypeC>); print("\n");
}
template <class T> void print_copy(const char* name) {
  print(name);
  print_field(typename T::ThrID{}); print_field(typename T::SrcLayout{});
  print_field(typename T::DstLayout{}); print_field(typename T::RefLayout{}); print("\n");
}
int main() { %s }
"""
# Traits to skip: the inner operations of TMA atoms, and forms that take a tensor map.
EXCLUDED_TRAITS = re.compile(r"_OP\b|PREFETCH|_PTR$|BULK_COPY_AUTO")
VALUE_TYPES_BY_PATTERN = {
    "TF32": "tfloat32_t,tfloat32_t,float",
    "F16BF16": "half_t,half_t,float",
    "_S8_": "int8_t,int8_t,int32_t",
    "MXF4|x64_TN_VS(?<!SPARSE_16x8x64_TN_VS)|x128_TN": "float_e2m1_t,float_e2m1_t,float",
    "": "float_e4m3_t,float_e4m3_t,float",
}


def read_headers(pattern):
    """Return the comment-free text of each CuTe header that matches `pattern`, by file name."""
    return {
        path.name: re.sub(r"//.*", "", path.read_text(errors="replace"))
        for path in sorted((CUTLASS_INCLUDE / "cute").glob(pattern))
    }


def generate_template_arguments(name, parameters):
    """Return sample template argument lists for the atom `name`, which declares `parameters`."""
    required = [
        parameter.split()[-1] for parameter in parameters.split(",") if "=" not in parameter
    ]
    types = next(
        type_list
        for pattern, type_list in VALUE_TYPES_BY_PATTERN.items()
        if re.search(pattern, name)
    ).split(",")
    sparse_scale = 2 if "SPARSE" in name else 1
    is_pair, is_scaled = "2x1SM" in name, "sf_type" in required
    choices = dict(
        zip(("a_type", "b_type", "c_type"), ([type_name] for type_name in types), strict=True)
    )
    choices |= {
        "sf_type": ["float_ue8m0_t"],
        "M": ["256"] * is_pair + ["128"] * (not is_pair or not is_scaled),
        "N": ["32", "192"],
        "VS": [str(32 * sparse_scale)],
        "ScaleC": ["1"],
        "a_major": ["UMMA::Major::K"],
        "b_major": ["UMMA::Major::K"],
        "tnspA": ["GMMA::Major::K"],
        "tnspB": ["GMMA::Major::K"],
        "D": ["float", "double"],
        "S": ["uint128_t"] + ["uint32_t", "uint64_t"] * (name == "UniversalCopy"),
        "TS": ["uint128_t"] + ["uint32_t", "uint64_t"] * ("ALWAYS" in name),
        "MaxVecBits": ["8", "128"],
    }
    choices["M"] += ["64"] * (not is_pair and not is_scaled)
    return [
        ",".join(arguments)
        for arguments in itertools.product(*(choices[parameter] for parameter in required))
    ]


def iter_header_atoms():
    """Yield (kind, name with arguments) for each specialization of MMA_Traits and Copy_Traits."""
    parameters_by_struct = {"AutoVectorizingCopyWithAssumedAlignment": "int MaxVecBits"}
    for text in read_headers("arch/*.hpp").values():
        for match in re.finditer(r"template\s*<([^;{}]*?)>\s*struct\s+(\w+)\s*[{;]", text):
            parameters_by_struct.setdefault(match[2], match[1])
    for text in read_headers("atom/*traits*.hpp").values():
        for kind, name in dict.fromkeys(
            re.findall(r"struct\s+(MMA|Copy)_Traits<\s*([\w:]+)", text)
        ):
            unqualified_name = name.split("::")[-1]
            parameters = parameters_by_struct.get(re.sub(r"^SM90_64x", "MMA_64x", unqualified_name))
            if EXCLUDED_TRAITS.search(name):
                continue
            if re.search("TMA|BULK", name):
                has_aux_parameter = re.search(rf"Copy_Traits<{name}, *\w+, *\w+>", text)
                yield kind, f"Copy_Traits<{name},_1024{',_1' * bool(has_aux_parameter)}>"
            elif parameters:
                yield from (
                    (kind, f"{name}<{arguments}>")
                    for arguments in generate_template_arguments(name, parameters)
                )
            else:
                yield kind, name


def compile_traits(atoms):
    """Return the thread IDs and layouts that C++ prints for each of `atoms`, by atom name."""
    headers = [name for name in read_headers("atom/*traits*.hpp") if "gmma" not in name]
    includes = "\n".join(f"#include <cute/atom/{name}>" for name in headers)

    def run_batch(batch):
        calls = []
        for kind, name in batch:
            is_template_argument = kind == "MMA" or name.startswith("Copy_Traits")
            argument = name if is_template_argument else f"Copy_Traits<{name}>"
            calls.append(f'print_{kind.lower()}<{argument}>("{name}");')
        return run_cpp(PROGRAM_TEMPLATE % (includes, "\n".join(calls)), "-O0").splitlines()

    with ThreadPoolExecutor(2) as pool:
        lines = itertools.chain(*pool.map(run_batch, (atoms[0::2], atoms[1::2])))
    return {name: fields for name, *fields in (line.split("|") for line in lines)}


def matches_cpp_layout(layout, cpp_text):
    """Return whether `layout` has the extents and offsets of the layout printed as `cpp_text`."""
    # CUTLASS wraps one stride of its 16x8x128 atoms in extra parentheses, so that it is not
    # congruent with the shape.
    expected = layouts.evaluate(cpp_text.replace("((_16,_8)))", "(_16,_8))"))
    indices = np.arange(expected.size)
    return (
        layout.extents == expected.extents
        and (layout.evaluate_at_index(indices) == expected.evaluate_at_index(indices)).all()
    )


def iter_differences(name, fields):
    """Yield a message for each difference between the library's atom `name` and C++'s `fields`."""
    is_mma = len(fields) == 6
    atom = name if is_mma else f"Copy_Atom<{name}, uint1_t>"
    attributes = ("thr_id", "A", "B", "C") if is_mma else ("thr_id", "src", "dst", "ref")
    try:
        for attribute, cpp_text in zip(attributes, fields, strict=False):
            if not matches_cpp_layout(
                layout := layouts.evaluate(f"atom = {atom}\natom.{attribute}"), cpp_text
            ):
                yield f"{name}.{attribute} is {cpp_text} in C++, and {layout} here"
        shape = is_mma and layouts.evaluate(f"atom = {atom}\natom.shape_mnk").shape
        if shape and shape != tuple(map(int, re.findall(r"\d+", fields[4]))):
            yield f"{name} has the shape {fields[4]} in C++, and {shape} here"
        yield from (f"{name}: {warning}" for warning in layouts.inspect(atom).warnings)
    except layouts.LayoutError as error:
        yield f"{name}: {error}"


def main():
    if CPP_SKIP_REASON:
        sys.exit(CPP_SKIP_REASON)
    traits = compile_traits(list(iter_header_atoms()))
    differences = [difference for item in traits.items() for difference in iter_differences(*item)]
    names = {re.sub(r"^Copy_Traits<|[<,].*", "", name) for name in traits}
    print(*differences, sep="\n")
    print(f"{len(names)} atoms in {len(traits)} instances: {len(differences)} differences")
    sys.exit(bool(differences))


if __name__ == "__main__":
    main()
