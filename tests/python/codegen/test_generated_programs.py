"""Random packages whose modules fight over a few names, in every kind of scope."""

import random

from . import packages

CONSTANTS = ("A", "B", "util_A", "max")
FUNCTIONS = ("f", "g", "min", "util_f")
MODULES = ("base", "util", "app")


def expression(chance, values, functions, depth):
    def part(*more):
        return expression(chance, [*values, *more], functions, depth - 1)

    if depth == 0:
        return chance.choice([*values, str(chance.randrange(9))])
    name = chance.choice(CONSTANTS)
    forms = [
        lambda: f"({part()} * 3 + {part()}) % 101",
        lambda: f"(lambda {name}: {part(name)})({part()})",
        lambda: f"(lambda {name}={part()}: {part(name)})()",
        lambda: f"sum({part(name)} for {name} in [{part()}])",
        lambda: f"dict({name}={part()})[{name!r}]",
        lambda: f"int(f'{{{chance.choice([*values, '1'])}}}')",
        lambda: f"len([{part()}, 0])",
    ]
    if functions:
        forms += [lambda: f"{chance.choice(functions)}({part()})"] * 4
    return chance.choice(forms)()


def function(chance, name, own, values, functions):
    def value(*more):
        return expression(chance, [*values, "x", *more], functions, 2)

    local = chance.choice(CONSTANTS)
    hidden = [each for each in values if each != local]
    first = expression(chance, [*hidden, "x"], functions, 1)
    state = chance.choice(own)
    body = chance.choice(
        [
            [f"global {state}", f"{state} = ({state} + x + 1) % 101", f"return {value()}"],
            [f"{local} = {first}", f"def inner(): return {value(local)}", "return inner()"],
            [f"match {first}:", f"    case {local}: return {value(local)}"],
            [f"return ({local} := {first}) + {value(local)}"],
            [
                "class Box:",
                f"    {local} = 7",
                f"    def get(): return {value()}",
                "return Box.get()",
            ],
            ["LOG.append(x)", f"return len(LOG) + {value()}"],
        ]
    )
    return [f"def {name}(x={chance.choice(values)}):", *(f"    {line}" for line in body)]


def program(seed):
    chance = random.Random(seed)
    exported, files = {}, {}
    for module in MODULES:
        free_values = chance.sample(CONSTANTS, len(CONSTANTS))
        free_functions = chance.sample(FUNCTIONS, len(FUNCTIONS))
        lines, values, functions = ["LOG = []"], [], []
        for other, (their_values, their_functions) in exported.items():
            values += [free_values.pop(), f"{other}.{chance.choice(their_values)}"]
            functions += [free_functions.pop(), f"{other}.{chance.choice(their_functions)}"]
            lines += [
                f"from . import {other}",
                f"from .{other} import {chance.choice(their_values)} as {values[-2]}",
                f"from .{other} import {chance.choice(their_functions)} as {functions[-2]}",
            ]
        for name in free_values:
            lines.append(f"{name} = {expression(chance, values, [], 1)}")
            values.append(name)
        own = [name for name in values if "." not in name]
        for name in free_functions:
            lines += function(chance, name, own, values, functions)
            functions.append(name)
        exported[module] = own, [name for name in functions if "." not in name]
        files[module] = "\n".join(lines) + "\n"
    calls = ", ".join((*(f"{name}()" for name in functions), *values))
    main = f"def main(): return {calls}\n"
    return f"{files['app']}{main}--- base.py\n{files['base']}--- util.py\n{files['util']}"


def test_generated_programs_behave_as_their_originals(tmp_path):
    expansions = {}
    for seed in range(60):
        packages.write(tmp_path, f"seed{seed}", program(seed))
        expansions[f"seed{seed}"] = packages.expand(tmp_path, f"seed{seed}")
    for package, (original, copy) in packages.outcomes(tmp_path, expansions).items():
        assert original.startswith("["), package
        assert copy == original, package
        assert expansions[package].imports == ()
