"""Random Python programs: each has a function `probe` that returns r0, r1 and r2."""

import textwrap

# Definitions that the frontend does not see. They mutate their arguments, immediately or through a
# stored reference.
OPAQUE_DEFINITIONS = """
kept = []
def touch(thing):
    if isinstance(thing, (list, dict)):
        thing[0] = 13
    else:
        thing.a = 13
def keep(thing):
    kept.append(thing)
def later():
    while kept:
        touch(kept.pop())
def twice(function):
    function(), function()
def opaque(n):
    return n % 3
"""
CLASSES = """import functools, math
from dataclasses import dataclass
class Box:
    b = 2
    def __init__(self, a):
        self.a = a
    def grow(self, n):
        self.a += n
    @property
    def sum(self):
        return self.a + self.b
class Wide(Box):
    def grow(self, n):
        super().grow(n)
        self.b = n
@dataclass
class Pair:
    a: int
    b: int = 3
    def grow(self, n):
        self.a, self.b = self.b, n
    sum = property(lambda self: self.a - self.b)
"""
REDUCERS = ("sum", "len", "min", "max", "any", "math.prod")


def indent_block(text):
    return textwrap.indent(text, "    ")


class PythonProgramGenerator:
    """A generator of Python fragments that tracks which names are in scope.

    `numbers` holds readable expressions and `lvalues` assignable ones. `calls` and `mutators` hold
    format strings of calls. `closures` holds the names of nested functions that take no argument.
    """

    def __init__(self, rng):
        self.rng, self.name_count, self.loop_depth = rng, 0, 0
        self.numbers, self.lvalues, self.calls = [], [], []
        self.lists, self.dicts, self.objects, self.closures, self.mutators = [], [], [], [], []

    def make_unique_name(self, prefix):
        self.name_count += 1
        return f"{prefix}{self.name_count}"

    def choose_one(self, *choices):
        return self.rng.choice(choices)

    def generate_digit(self):
        return str(self.rng.randint(1, 9))

    def generate_sequence(self, depth):
        a, b = self.generate_expression(depth), self.generate_expression(depth)
        body = self.generate_in_scope(lambda: self.generate_expression(depth), numbers=["x"])
        return self.choose_one(
            f"({a}, {b})",
            f"[{a}, 4, {b}][{self.choose_one('1:', '::-1', ':-1')}]",
            f"range(1, {self.rng.randint(2, 4)})",
            f"[{body} for x in ({a}, 2) {self.choose_one('', 'if x != 1')}]",
            f"tuple({body} for x in range(2))",
            f"list(map(lambda x: {body}, [{a}]))",
            f"sorted(({a}, {b}, 3), key=lambda x: -x)",
            "[x * y for x, y in "
            f"{self.choose_one(f'zip(({a}, 1), (2, 3))', f'enumerate(({a}, 5))')}]",
            *(
                self.choose_one(name, f"{name} + [{a}]", f"(*{name}, {a})")
                for name in self.lists[-2:]
            ),
        )

    def generate_expression(self, depth=2):
        rng = self.rng
        if depth <= 0 or rng.random() < 0.25:
            literal = self.choose_one(*[self.generate_digit()] * 6, "0", "200", "True")
            return self.choose_one(literal, literal, *self.numbers[-7:])
        a, b, c = (self.generate_expression(depth - 1) for _ in range(3))
        operator = self.choose_one(*"++--*&|^<>", "==", "!=", "and", "or")
        return self.choose_one(
            *[f"({a} {operator} {b})"] * 4,
            f"({a} {self.choose_one('//', '%')} {self.choose_one(self.generate_digit(), '-3')})",
            self.choose_one(f"({a} >> 1)", f"({a} << 2)", f"({a} % 5) ** 2", f"({a} < {b} <= {c})"),
            f"({self.choose_one('-', 'not ')}{a})",
            f"({a} if {b} else {c})",
            self.choose_one(
                f"abs({a})", f"int({a} / 2)", f"math.gcd({a}, 12)", f"divmod({a}, 4)[1]"
            ),
            self.choose_one(
                f"isinstance({a}, bool)", f"({a} in ({b}, 2))", f"{{1: {a}}}.get({b}, 7)"
            ),
            f"{self.choose_one(*REDUCERS)}({self.generate_sequence(depth - 2)})",
            f"({self.generate_sequence(depth - 2)})[{self.choose_one('0', '-1')}]",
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
        attributes = ("numbers", "lvalues", "calls", "lists", "dicts", "objects", "closures")
        saved_scope = {attribute: [*getattr(self, attribute)] for attribute in attributes}
        for attribute, names in extra_names.items():
            getattr(self, attribute).extend(names)
        text = generate()
        vars(self).update(saved_scope)
        return text

    def generate_block(self, depth, **extra_names):
        statement_count = self.rng.randint(1, 3)
        return indent_block(
            self.generate_in_scope(
                lambda: "\n".join(self.generate_statement(depth) for _ in range(statement_count)),
                **extra_names,
            )
        )

    def declare_variables(self, *names):
        self.numbers += names
        self.lvalues += names

    def generate_declaration(self):
        name, value, kind = (
            self.make_unique_name("v"),
            self.generate_expression(),
            self.choose_one(*"nnnldo"),
        )
        if kind == "n":
            forms = (
                f"{name} = {value}",
                f"{name}, *_ = {self.generate_sequence(1)}",
                f"({name} := {value})",
            )
            self.declare_variables(name)
            return self.choose_one(*forms)
        if kind == "o":
            initializer = self.choose_one(
                f"{self.choose_one('Box', 'Wide', 'Pair')}({value})", *self.objects[-1:]
            )
            self.objects.append(name)
            self.numbers.append(f"{name}.sum")
            self.declare_variables(f"{name}.a", f"{name}.b")
        elif kind == "l":
            aliases_and_copies = (
                self.choose_one(
                    list_name,
                    list_name,
                    f"{list_name}[:]",
                    f"list({list_name})",
                    f"[{list_name}][0]",
                )
                for list_name in self.lists
            )
            initializer = self.choose_one(f"[{value}, 3]", f"[{value}] * 2", *aliases_and_copies)
            self.lists.append(name)
            self.declare_variables(f"{name}[0]", f"{name}[-1]")
        else:
            initializer = self.choose_one(f"{{0: {value}, 'k': 2}}", *self.dicts[-1:])
            self.dicts.append(name)
            self.declare_variables(f"{name}[0]", f"{name}['k']")
        return f"{name} = {initializer}"

    def generate_closure(self, depth):
        name = self.make_unique_name("f")
        if self.rng.random() < 0.5:
            nonlocals = ", ".join({lvalue: 0 for lvalue in self.lvalues if lvalue.isidentifier()})
            outer_loop_depth, self.loop_depth = self.loop_depth, 0
            body = self.generate_block(depth - 1)
            self.loop_depth = outer_loop_depth
            self.closures.append(name)
            return f"def {name}():\n    nonlocal {nonlocals}\n{body}"
        default, body = (
            self.generate_expression(1),
            self.generate_in_scope(self.generate_expression, numbers=["p", "q"]),
        )
        self.calls += [f"{name}({{0}})", f"{name}(q={{0}}, p={{1}})"]
        return f"{name} = lambda p, q={default}: {body}"

    def generate_mutation(self):
        target, other_target, value = (
            self.rng.choice(self.lvalues),
            self.rng.choice(self.lvalues),
            self.generate_expression(),
        )
        mutables = [*self.lists, *self.dicts, *self.objects][-3:]
        methods = f"append({value})", "reverse()", "sort()", f"insert(0, {value})"
        return self.choose_one(
            *[f"{target} {self.choose_one('', '', *'+-*|')}= {value}"] * 5,
            self.choose_one(
                f"{target}, {other_target} = {other_target}, {value}",
                f"{target} = {other_target} = {value}",
            ),
            self.choose_one("later()", f"{target} = opaque(8)"),
            *(
                self.choose_one(f"{name}.{self.choose_one(*methods)}", f"{name} += [{value}]")
                for name in self.lists[-2:]
            ),
            *(
                self.choose_one(f"{name}.update(k={value})", f"{name}.setdefault(0, 1)")
                for name in self.dicts[-1:]
            ),
            *(
                self.choose_one(f"{name}.grow({value})", f"setattr({name}, 'a', 5)")
                for name in self.objects[-2:]
            ),
            *(f"{self.choose_one('touch', 'keep')}({name})" for name in mutables[:1]),
            *(
                template.format(name, value)
                for template in self.mutators
                for name in self.lists[-1:]
            ),
            *(
                self.choose_one(f"{name}()", f"{name}()", f"twice({name})")
                for name in self.closures[-2:]
            ),
            *[f"if {self.generate_condition()}:\n    {self.choose_one('break', 'continue')}"]
            * bool(self.loop_depth),
            *["Box.b = 6"] * bool(self.objects),
        )

    def generate_loop(self, depth):
        name, self.loop_depth = self.make_unique_name("i"), self.loop_depth + 1
        body, trip_count = (
            self.generate_block(depth - 1, numbers=[name]),
            self.choose_one(*"0123", "opaque(5)"),
        )
        self.loop_depth -= 1
        header = self.choose_one(
            f"for {name} in range({trip_count}):",
            f"for {name} in tuple({self.generate_sequence(1)})[:3]:",
            f"{name} = {trip_count}\nwhile {name} > 0:\n    {name} -= 1",
        )
        else_clause = (
            f"\nelse:\n{self.generate_block(depth - 1)}" if self.rng.random() < 0.3 else ""
        )
        return f"{header}\n{body}{else_clause}"

    def generate_compound(self, depth):
        """Return an `if`, `match` or `try` statement."""
        a, b, c = (self.generate_block(depth - 1) for _ in range(3))
        cases = f"case (0 | 1, _):\n{a}\ncase (_, y) if y > 2:\n{b}\ncase _:\n{c}"
        return self.choose_one(
            f"if {self.generate_condition()}:\n{a}",
            f"if {self.generate_condition()}:\n{a}\nelse:\n{b}",
            f"if {self.generate_condition()}:\n{a}\n"
            f"elif {self.generate_condition()}:\n{b}\nelse:\n{c}",
            f"match ({self.generate_condition()}, {self.generate_expression(1)}):\n"
            f"{indent_block(cases)}",
            f"try:\n{a}\n    1 // {self.generate_condition()}\n{b}\nexcept ZeroDivisionError:\n{c}",
            f"try:\n{a}\nfinally:\n{b}",
        )

    def generate_statement(self, depth):
        compound_generators = [
            lambda generate=generate: generate(depth)
            for generate in (
                self.generate_compound,
                self.generate_compound,
                self.generate_loop,
                self.generate_closure,
            )
        ]
        return self.rng.choice(
            [
                *[self.generate_declaration] * 4,
                *[self.generate_mutation] * 5,
                *(compound_generators if depth else []),
            ]
        )()

    def generate_return_value(self, *parameters):
        """Return an expression that may use `parameters`."""
        return self.generate_in_scope(self.generate_expression, numbers=parameters)

    def generate_helper(self):
        """Return a module-level function definition, and register a call of it."""
        name, digit, other_digit = (
            self.make_unique_name("h"),
            self.generate_digit(),
            self.generate_digit(),
        )
        base_definition = f"def {name}(p, q=2):\n    return {self.generate_return_value('p', 'q')}"
        text = self.choose_one(
            base_definition,
            f"@functools.lru_cache\n{base_definition}",
            f"def {name}_(f):\n    return lambda *a: f(*a) + {digit}\n@{name}_\n{base_definition}",
            f"{base_definition}\n{name} = functools.partial({name}, q={digit})",
            f"K{name} = {digit}\ndef {name}(p, q=K{name}):\n"
            f"    return p + q * K{name}\nK{name} = {other_digit}",
            f"K{name} = {digit}\ndef {name}(p):\n    global K{name}\n"
            f"    K{name} += 1\n    return K{name}",
            f"def {name}(p, seen=[]):\n    seen.append(p)\n    return len(seen)",
            f"def {name}(p, n=3):\n    return p if n == 0 else {name}(p + n, n - 1)",
            f"def {name}(*a, **k):\n    for x in a:\n"
            f"        if x > {digit}:\n            return x\n    return len(k)",
            f"def {name}_():\n    yield {digit}\ndef {name}(p):\n    return p + sum({name}_())",
            f"def {name}(p):\n    return [f() for f in [lambda: i + p for i in range(3)]][0]",
        )
        self.calls.append(f"{name}({{0}})")
        return text

    def generate_mutator(self):
        """Return a function that may mutate the list passed as its first argument."""
        name = self.make_unique_name("g")
        body = self.generate_block(1, numbers=["t[0]", "p"], lvalues=["t[0]", "p"], lists=["t"])
        self.mutators.append(f"{name}({{0}}, {{1}})")
        return f"def {name}(t, p):\n{body}"


def generate_python_program(rng):
    generator = PythonProgramGenerator(rng)
    definitions = [generator.generate_helper() for _ in range(rng.randint(0, 3))]
    definitions += [generator.generate_mutator() for _ in range(rng.randint(0, 1))]
    generator.declare_variables("n", "m")
    lines = [f"n, m = {generator.generate_digit()}, {generator.generate_digit()}"]
    lines += [generator.generate_statement(2) for _ in range(rng.randint(2, 8))]
    results = [*rng.sample(generator.numbers, 2), generator.generate_expression()]
    lines += [f"r{index} = {expression}" for index, expression in enumerate(results)]
    body = indent_block("\n".join([*lines, "return r0, r1, r2"]))
    return "\n".join([CLASSES, *definitions, f"def probe():\n{body}\n"])
