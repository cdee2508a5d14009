"""Random C++ programs: each is a namespace whose `probe` ends by defining r0, r1 and r2.

Their only undefined behaviour is signed overflow, which traps under g++ and stops that program
alone.
"""

TYPES = ["int"] * 5 + ["unsigned", "long", "short", "size_t", "bool", "uint8_t", "int64_t", "auto"]
# Definitions that the frontend does not see. They mutate their arguments, immediately or through a
# stored pointer.
OPAQUE_DEFINITIONS = """
int* kept = nullptr;
void touch(int& n) { n = n % 7 + 3; }
void poke(int* n) { *n = *n % 5 + 11; }
void keep(int* n) { kept = n; }
void later() { if (kept) *kept = 13; kept = nullptr; }
template <class F> void twice(F f) { f(); f(); }
template <class S> void tune(S& s) { s.a = 6; }
int opaque(int n) { return n % 3; }
"""


class CppProgramGenerator:
    """A generator of C++ fragments that tracks which names are in scope.

    `calls` and `mutators` hold format strings of call expressions and mutating call statements.
    `closures` holds the names of lambdas that capture by reference and take no argument.
    """

    def __init__(self, rng):
        self.rng, self.name_count = rng, 0
        self.numbers, self.ints, self.lvalues = [], [], []  # readable, bindable to int&, assignable
        self.calls, self.constants, self.objects, self.closures = [], [], [], []
        self.mutators, self.loop_depth = [], 0

    def make_unique_name(self, prefix):
        self.name_count += 1
        return f"{prefix}{self.name_count}"

    def choose_one(self, *choices):
        return self.rng.choice(choices)

    def generate_digit(self):
        return str(self.rng.randint(1, 9))

    def generate_type(self):
        return self.rng.choice(TYPES[:-1])

    def generate_constant(self):
        return self.choose_one(self.generate_digit(), *self.constants)

    def generate_expression(self, depth=2):
        rng = self.rng
        if depth == 0 or rng.random() < 0.25:
            literal = self.choose_one(
                *[self.generate_digit()] * 6, "0", "3u", "0x1F", "010", "200", "5L", "true"
            )
            return self.choose_one(literal, literal, *self.numbers[-6:], *self.constants[-2:])
        a, b, c = (self.generate_expression(depth - 1) for _ in range(3))
        operator = self.choose_one(*"++--*&|^<>", "==", "!=", "<=", ">=", "&&", "||")
        return self.choose_one(
            *[f"({a} {operator} {b})"] * 4,
            f"{a} {self.choose_one(*'+-*')} {b}",
            f"({a}) {self.choose_one('/', '%')} "
            f"{self.choose_one(self.generate_digit(), '4u', '-3')}",
            f"(({a}) >> {rng.randint(0, 3)})",
            f"((({a}) & 15) << {rng.randint(0, 3)})",
            f"({self.choose_one(*'-~!+')}({a}))",
            f"({a} ? {b} : {c})",
            self.choose_one(
                f"static_cast<{self.generate_type()}>({a})",
                f"(({self.generate_type()})({a}))",
                f"int({a})",
            ),
            f"std::{self.choose_one('min', 'max')}<{self.choose_one('int', 'long')}>({a}, {b})",
            f"sizeof({self.choose_one(self.generate_type(), *self.numbers[-1:])})",
            *(
                template.format(a, b)
                for template in rng.sample(self.calls, min(len(self.calls), 3))
            ),
        )

    def generate_condition(self):
        return self.choose_one(
            self.generate_expression(),
            self.generate_expression(),
            f"opaque({self.generate_digit()})",
        )

    def generate_in_scope(self, generate, **extra_names):
        """Return `generate()` with `extra_names` temporarily added to the scope lists."""
        attributes = ("numbers", "ints", "lvalues", "calls", "objects", "closures")
        saved_scope = {attribute: [*getattr(self, attribute)] for attribute in attributes}
        for attribute, names in extra_names.items():
            getattr(self, attribute).extend(names)
        text = generate()
        vars(self).update(saved_scope)
        return text

    def generate_block(self, depth, **extra_names):
        statement_count = self.rng.randint(1, 3)
        body = self.generate_in_scope(
            lambda: "\n".join(self.generate_statement(depth) for _ in range(statement_count)),
            **extra_names,
        )
        return f"{{\n{body}\n}}"

    def declare_variable(self, name, is_int=True):
        self.numbers.append(name)
        self.lvalues.append(name)
        self.ints += [name] if is_int else []

    def generate_declaration(self):
        name, value, type_name = (
            self.make_unique_name("v"),
            self.generate_expression(),
            self.rng.choice(TYPES),
        )
        int_lvalue, int_value = self.rng.choice(self.ints), f"int({value})"
        elements, fields = [f"{name}[{index}]" for index in range(3)], [f"{name}.a", f"{name}.b"]
        text, new_lvalues, is_int = self.choose_one(
            *[(f"{type_name} {name} = {value};", [name], type_name == "int")] * 4,
            (f"int {name}{self.choose_one(f'{{{int_value}}}', f'(0 + {value})')};", [name], True),
            (f"{self.choose_one('int', 'auto')}& {name} = {int_lvalue};", [name], True),
            (f"int* {name} = &{int_lvalue};", [f"(*{name})"], True),
            (f"int {name}[3] = {{{int_value}, {self.generate_digit()}}};", elements, True),
            (f"std::array<int, 3> {name} = {{{int_value}, 2, {int_lvalue}}};", elements, True),
            (f"Pair {name}{{{int_value}{self.choose_one('', ', 4')}}};", fields, True),
            (f"Box {name}({value});", fields, True),
            *(
                (f"{self.choose_one('auto', 'auto&')} {name} = {instance};", fields, True)
                for instance in self.objects
            ),
            (f"auto [{name}, {name}_] = std::make_pair({int_value}, {int_lvalue});", [name], True),
            (f"const {self.generate_type()}& {name} = {int_lvalue};", [], False),
            (f"const {type_name} {name} = {value};", [], False),
        )
        for lvalue in new_lvalues:
            self.declare_variable(lvalue, is_int)
        self.numbers += [] if new_lvalues else [name]
        self.objects += [name] if new_lvalues == fields else []
        return text

    def generate_closure(self, depth):
        name, captured = self.make_unique_name("f"), self.rng.choice(self.ints)
        if self.rng.random() < 0.5:
            outer_loop_depth, self.loop_depth = self.loop_depth, 0
            text = f"auto {name} = [&] {self.generate_block(depth - 1)};"
            self.loop_depth = outer_loop_depth
            self.closures.append(name)
            return text
        capture = self.choose_one("=", "&", f"=, c = {captured}")
        body = self.generate_in_scope(
            self.generate_expression, numbers=["x", *["c"] * ("c" in capture)]
        )
        self.calls.append(f"{name}({{0}})")
        parameter_type = self.choose_one("auto", self.generate_type())
        return f"auto {name} = [{capture}]({parameter_type} x) {{ return {body}; }};"

    def generate_mutation(self):
        rng, target, value = self.rng, self.rng.choice(self.lvalues), self.generate_expression()
        a, b = rng.choice(self.ints), rng.choice(self.ints)
        return self.choose_one(
            *[f"{target} {self.choose_one('', '', *'+-*&|^')}= {value};"] * 5,
            self.choose_one(
                f"{a}++;", f"--{a};", f"{target} = ({a} = {self.generate_digit()}) + 1;"
            ),
            self.choose_one(
                f"{self.generate_condition()} && ({a} += 2);", f"({value} ? {a} : {b}) = 7;"
            ),
            f"std::swap({a}, {b});",
            self.choose_one(f"touch({a});", f"poke(&{a});", "later();", f"{a} = opaque(8);"),
            *(template.format(a, value) for template in self.mutators[-2:]),
            *(
                self.choose_one(f"{closure}();", f"{closure}();", f"twice({closure});")
                for closure in self.closures[-2:]
            ),
            *(
                self.choose_one(f"{instance}.grow({value});", f"tune({instance});")
                for instance in self.objects[-1:]
            ),
            *(
                self.choose_one(f"{instance} = {{3}};", f"{a} = {instance}.sum();")
                for instance in self.objects[-1:]
            ),
            *[f"if ({self.generate_condition()}) {self.choose_one('break', 'continue')};"]
            * bool(self.loop_depth),
        )

    def generate_loop(self, depth):
        name, self.loop_depth = self.make_unique_name("i"), self.loop_depth + 1
        body, trip_count = (
            self.generate_block(depth - 1, numbers=[name]),
            self.choose_one(*"01234", "opaque(5)"),
        )
        self.loop_depth -= 1
        return self.choose_one(
            *[f"for (int {name} = 0; {name} < {trip_count}; ++{name}) {body}"] * 2,
            f"for (int {name} : {{2, 5, 3}}) {body}",
            f"{{ int {name} = {trip_count}; while ({name}-- > 0) {body} }}",
            f"{{ int {name} = 0; do {body} while (++{name} < {trip_count}); }}",
        )

    def generate_switch(self, depth):
        labels = self.rng.sample(["case 0", "case 1", "case 2", "default"], 3)
        cases = (
            f"{label}: {self.generate_block(depth - 1)} {self.choose_one('break;', '')}"
            for label in labels
        )
        return f"switch (int({self.generate_condition()}) & 3) {{\n" + "\n".join(cases) + "\n}"

    def generate_statement(self, depth):
        def generate_if():
            else_clause = (
                f" else {self.generate_block(depth - 1)}" if self.rng.random() < 0.5 else ""
            )
            return f"if ({self.generate_condition()}) {self.generate_block(depth - 1)}{else_clause}"

        def generate_shadowing_block():
            name = self.rng.choice(
                [lvalue for lvalue in self.ints if lvalue.isidentifier()] or ["spare"]
            )
            return f"{{ int {name} = {self.generate_digit()}; {self.generate_block(depth - 1)} }}"

        compound_generators = [generate_if, generate_if, generate_shadowing_block]
        compound_generators += (
            lambda generate=generate: generate(depth)
            for generate in (self.generate_loop, self.generate_switch, self.generate_closure)
        )
        return self.rng.choice(
            [
                *[self.generate_declaration] * 3,
                *[self.generate_mutation] * 6,
                *(compound_generators if depth else []),
            ]
        )()

    def generate_return_value(self, *parameters):
        """Return an expression that may use `parameters`."""
        return self.generate_in_scope(self.generate_expression, numbers=parameters)

    def generate_helper(self):
        """Return a namespace-scope definition, and register the expressions that use it."""
        name, x_type, y_type, result_type = (
            self.make_unique_name("h"),
            self.generate_type(),
            self.generate_type(),
            self.generate_type(),
        )
        digit, other_digit, constant = (
            self.generate_digit(),
            self.generate_digit(),
            self.generate_constant(),
        )
        first_value, second_value = self.generate_return_value("x"), self.generate_return_value("x")
        text, calls, constants = self.choose_one(
            (f"{result_type} {name}({x_type} x, {y_type} y = {constant}) "
             f"{{ return {self.generate_return_value('x', 'y')}; }}",
             [f"{name}({{0}}, {{1}})", f"{name}({{0}})"], []),
            (f"{result_type} {name}(int x) {{ if ({self.generate_return_value('x')}) "
             f"return {first_value}; return {second_value}; }}",
             [f"{name}({{0}})"], []),
            (f"int {name}(int x) {{ return {first_value}; }}\n"
             f"int {name}(unsigned x) {{ return {second_value}; }}\n"
             f"template <class T> int {name}(T) {{ return {digit}; }}", [f"{name}({{0}})"], []),
            (f"template <class T> T {name}(T x) {{ return {first_value}; }}\n"
             f"template <> long {name}<long>(long x) {{ return {second_value}; }}",
             [f"{name}({{0}})", f"{name}<{result_type}>({{0}})"], []),
            (f"constexpr int {name}(int n) {{ return n < 2 ? {digit} : n + {name}(n - 2); }}",
             [], [f"{name}({other_digit})"]),
            (f"template <class... T> auto {name}(T... x) "
             f"{{ return (x {self.choose_one(*'+-')} ...); }}",
             [f"{name}({{0}}, {{1}}, 2)"], []),
            (f"int {name}(int x) {{ static int seen = 0; if (!seen) seen = 1; return x; }}",
             [f"{name}({{0}})"], []),
            (f"constexpr {result_type} {name} = {digit} * {constant} - {other_digit};",
             [], [f"int({name})"]),
            (f"#define {name}(a, b) a * b + {digit}", [f"({name}({{0}}, {{1}}))"], []),
            (f"#if {digit} > {other_digit} {self.choose_one('or', 'and')} not defined({name})\n"
             f"#define {name} 3\n#else\n#define {name} {digit} - 1\n#endif", [], [f"({name})"]),
            (f"enum {{ {name}_ = {digit}, {name} }};", [], [f"int({name})"]),
            (f"constexpr int {name} = {digit};\n"
             f"namespace n{name} {{ constexpr int k = {name} + 1;\n"
             f"constexpr int {name} = {other_digit}; constexpr int m = {name} * 2; }}",
             [], [f"n{name}::k", f"n{name}::m"]),
            (f"template <int N, class = void> struct {name} {{ static const int k = N + 1; }};\n"
             f"template <int N> struct {name}<N, std::enable_if_t<N % 2 == 0>> "
             f"{{ static constexpr {result_type} k = N * {digit}; }};\n"
             f"template <> struct {name}<{other_digit}> {{ enum {{ k = 40 }}; }};",
             [], [f"int({name}<{self.generate_constant()}>::k)" for _ in range(2)]),
            (f"template <class T> constexpr int {name} = "
             f"std::is_same_v<T, {x_type}> ? 8 : sizeof(T);",
             [], [f"{name}<{self.choose_one('', 'const ')}{self.choose_one(x_type, y_type)}>"]),
            (f"template <int N> int {name}() {{ if constexpr (N > 4) return N; else return -N; }}",
             [f"{name}<{constant}>()"], []),
        )  # fmt: skip
        self.calls += calls
        self.constants += constants
        return text

    def generate_mutator(self):
        """Return a function that mutates its first parameter: a reference, pointer or copy."""
        name, (declarator, target) = (
            self.make_unique_name("g"),
            self.choose_one(("&", "n"), ("*", "(*n)"), ("", "n")),
        )
        body = self.generate_block(1, numbers=[target, "x"], ints=[target], lvalues=[target, "x"])
        self.mutators.append(f"{name}({'&' if declarator == '*' else ''}{{0}}, {{1}});")
        return f"void {name}(int{declarator} n, int x) {body}"


STRUCTS = """struct Pair { int a; int b = 2;
  void grow(int n) { a += n; } int sum() const { return a + b; } };
struct Box { int a, b; Box(int n) : a(n), b(a + 1) { b *= 2; }
  void grow(int n) { this->b = n; } int sum() const { return a - b; } };"""


def generate_cpp_program(rng, namespace):
    """Return the source of a random program inside `namespace`."""
    generator = CppProgramGenerator(rng)
    definitions = [generator.generate_helper() for _ in range(rng.randint(0, 3))]
    definitions += [generator.generate_mutator() for _ in range(rng.randint(0, 1))]
    if rng.random() < 0.2:
        definitions.append("int shared = 4;\nvoid bump(int, int n) { shared += n & 3; }")
        generator.declare_variable("shared")
        generator.mutators.append("bump({0}, {1});")
    generator.declare_variable("n")
    generator.declare_variable("m")
    lines = [f"int n = {generator.generate_digit()}, m = {generator.generate_digit()};"]
    lines += ["keep(&m);"] if rng.random() < 0.1 else []
    lines += [generator.generate_statement(2) for _ in range(rng.randint(1, 6))]
    results = [*rng.sample(generator.numbers, 2), generator.generate_expression()]
    lines += [f"long long r{index} = {expression};" for index, expression in enumerate(results)]
    lines.append("report(r0, r1, r2);")
    body = "\n".join(lines)
    return "\n".join(
        [f"namespace {namespace} {{", STRUCTS, *definitions, f"void probe() {{\n{body}\n}}\n}}"]
    )
