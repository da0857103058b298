"""api_listing.py PROMISED PRESENT: fails if the public API has lost or changed a line.

Each argument is a folder of rustdoc's JSON. The listing holds what the pages of the `ferrib`
crate show, one fact a line, under the paths that users write. Items may therefore move between
crates, which is what the usual checkers cannot follow.
"""

import json
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

Json = Any
FORMAT_VERSION = 57
STANDARD_CRATES = {"core", "alloc", "std"}
PROMISED_AUTO_TRAITS = {"Send", "Sync", "Unpin", "UnwindSafe", "RefUnwindSafe"}


@dataclass(frozen=True)
class Item:
    crate: str
    id: int


def only(variant: Json) -> tuple[str, Json]:
    """The name and the contents of one of rustdoc's enums."""
    if isinstance(variant, str):
        return variant, None
    [(name, contents)] = variant.items()
    return name, contents


class Api:
    """The items that can be named from the `ferrib` crate."""

    def __init__(self, folder: Path) -> None:
        self.crates = {file.stem: json.loads(file.read_text()) for file in folder.glob("*.json")}
        if {crate["format_version"] for crate in self.crates.values()} != {FORMAT_VERSION}:
            sys.exit(f"error: {folder} does not hold rustdoc JSON of version {FORMAT_VERSION}")
        self.definitions = {
            (*summary["path"], summary["kind"]): Item(name, int(number))
            for name, crate in self.crates.items()
            for number, summary in crate["paths"].items()
            if summary["crate_id"] == 0
        }
        self.items = dict(self.walk(Item("ferrib", self.crates["ferrib"]["root"]), "ferrib"))

    def data(self, item: Item) -> Json:
        return self.crates[item.crate]["index"][str(item.id)]

    def summary(self, item: Item) -> Json:
        return self.crates[item.crate]["paths"][str(item.id)]

    def definition(self, item: Item) -> Item | None:
        """The item in the crate that defines it, unless that is another project's."""
        known = self.crates[item.crate]["index"].get(str(item.id))
        if known and known["crate_id"] == 0:
            return item
        summary = self.summary(item)
        return self.definitions.get((*summary["path"], summary["kind"]))

    def is_shown(self, item: Item) -> bool:
        data = self.data(item)
        is_hidden = {"other": "#[doc(hidden)]"} in data["attrs"]
        return data["visibility"] in ("public", "default") and not is_hidden

    def shown(self, crate: str, numbers: list[int]) -> list[Item]:
        return [item for number in numbers if self.is_shown(item := Item(crate, number))]

    def walk(self, module: Item, path: str) -> Iterator[tuple[str, Item]]:
        for item in self.shown(module.crate, self.data(module)["inner"]["module"]["items"]):
            kind, inner = only(self.data(item)["inner"])
            name = self.data(item)["name"]
            if kind == "use":
                source = self.definition(Item(item.crate, inner["id"]))
                if source is None:
                    sys.exit(f"error: {path} re-exports {inner['source']} of another project")
                if inner["is_glob"]:
                    yield from self.walk(source, path)
                    continue
                if not self.is_shown(source):
                    continue
                item, name = source, inner["name"]
            if name is not None:
                yield f"{path}::{name}", item
                if "module" in self.data(item)["inner"]:
                    yield from self.walk(item, f"{path}::{name}")


class Listing:
    """Prints an API. A type goes by the first of its paths that is among `promised`."""

    def __init__(self, api: Api, promised: set[str]) -> None:
        self.api = api
        paths = sorted(api.items, key=lambda path: (path not in promised, path), reverse=True)
        self.names = {api.items[path]: path for path in paths}

    def lines(self) -> set[str]:
        return {line for path, item in self.api.items.items() for line in self.facts(path, item)}

    def facts(self, path: str, item: Item) -> Iterator[str]:
        data = self.api.data(item)
        kind, inner = only(data["inner"])
        text = Types(self, item.crate, {"Self": path})
        yield f"{path}: {text.declaration(kind, inner)}"
        is_open = "non_exhaustive" in data["attrs"]
        if kind in ("struct", "variant", "enum"):
            shape, body = only(inner.get("kind", {"variants": inner}))
            numbers = body.get("fields", body.get("variants")) if isinstance(body, dict) else body
            members = self.api.shown(item.crate, numbers or [])
            names = [self.api.data(member)["name"] for member in members]
            if not is_open and len(members) == len(numbers or []):
                yield f"{path}: exactly {shape} {sorted(names)}"
            for name, member in zip(names, members):
                yield from self.facts(f"{path}::{name}", member)
            for block in self.api.shown(item.crate, inner.get("impls", [])):
                yield from self.implementation(path, block)
        elif kind == "trait":
            members = [Item(item.crate, number) for number in inner["items"]]
            required = (member for member in members if not self.is_provided(member))
            yield f"{path}: requires {sorted(self.api.data(it)['name'] for it in required)}"
            yield from self.members(path, item.crate, inner["items"], text)
            for block in self.api.shown(item.crate, inner["implementations"]):
                yield from self.implementation(path, block)

    def is_provided(self, member: Item) -> bool:
        _, inner = only(self.api.data(member)["inner"])
        return bool(inner.get("has_body") or inner.get("value"))

    def members(self, path: str, crate: str, numbers: list[int], text: "Types") -> Iterator[str]:
        for member in self.api.shown(crate, numbers):
            data = self.api.data(member)
            yield f"{path}::{data['name']}: {text.declaration(*only(data['inner']))}"

    def implementation(self, path: str, block: Item) -> Iterator[str]:
        inner = self.api.data(block)["inner"]["impl"]
        if inner["blanket_impl"] or inner["is_negative"]:
            return
        owner = Types(self, block.crate, {}).type(inner["for"])
        text = Types(self, block.crate, {"Self": owner})
        if inner["trait"] is None:
            yield from self.members(path, block.crate, inner["items"], text)
            return
        trait = text.path(inner["trait"])
        if inner["is_synthetic"] and trait not in PROMISED_AUTO_TRAITS:
            return
        types = [self.api.data(Item(block.crate, number)) for number in inner["items"]]
        types = [it for it in types if "assoc_type" in it["inner"]]
        where = "".join(f", {it['name']} {text.declaration(*only(it['inner']))}" for it in types)
        line = f"impl{text.generics(inner['generics'])} {trait} for {owner}{where}"
        # What involves a hidden type, or another project's, is not promised.
        if "hidden " not in line:
            yield line


@dataclass
class Types:
    """Prints the types in one crate's items. Aliases are expanded, and `bound` is substituted."""

    listing: Listing
    crate: str
    bound: dict[str, str]

    def declaration(self, kind: str, inner: Json) -> str:
        match kind:
            case "function":
                safety = "unsafe " if inner["header"]["is_unsafe"] else ""
                const = "const " if inner["header"]["is_const"] else ""
                future = "async " if inner["header"]["is_async"] else ""
                inputs = self.tuple([kind for _, kind in inner["sig"]["inputs"]])
                output = self.type(inner["sig"]["output"] or {"tuple": []})
                generics = self.generics(inner["generics"])
                return f"{const}{future}{safety}fn{generics}{inputs} -> {output}"
            case "struct_field":
                return self.type(inner)
            case "constant" | "assoc_const" | "static" | "type_alias" | "assoc_type":
                return f"{kind} {self.type(inner['type']) if inner['type'] else ''}"
            case "trait":
                safety = "unsafe " if inner["is_unsafe"] else ""
                dyn = "dyn " if inner["is_dyn_compatible"] else ""
                bounds = self.bounds(inner["bounds"])
                return f"{safety}{dyn}trait{self.generics(inner['generics'])}: {bounds}"
            case "struct" | "enum":
                return f"{kind}{self.generics(inner['generics'])}"
            case "module" | "variant" | "macro":
                return kind
        sys.exit(f"error: the listing cannot print an item of the kind {kind}")

    def generics(self, generics: Json) -> str:
        parts = []
        for parameter in generics["params"]:
            kind, inner = only(parameter["kind"])
            if kind != "lifetime" and not inner.get("is_synthetic"):
                parts.append(f"{parameter['name']}: {self.bounds(inner.get('bounds', []))}")
        for kind, inner in map(only, generics["where_predicates"]):
            if kind == "bound_predicate":
                parts.append(f"{self.type(inner['type'])}: {self.bounds(inner['bounds'])}")
        return f"<{', '.join(parts)}>" if parts else ""

    def bounds(self, bounds: Json) -> str:
        def one(kind: str, inner: Json) -> str:
            if kind != "trait_bound":
                return str(inner)
            return ("?" if inner["modifier"] == "maybe" else "") + self.path(inner["trait"])

        return " + ".join(sorted(one(*only(bound)) for bound in bounds))

    def tuple(self, types: Json) -> str:
        return f"({', '.join(map(self.type, types))})"

    def type(self, variant: Json) -> str:
        kind, inner = only(variant)
        match kind:
            case "resolved_path":
                return self.path(inner)
            case "generic" | "primitive" | "lifetime":
                return self.bound.get(inner, inner)
            case "type":
                return self.type(inner)
            case "const":
                return str(inner["expr"])
            case "tuple":
                return self.tuple(inner)
            case "slice":
                return f"[{self.type(inner)}]"
            case "array":
                return f"[{self.type(inner['type'])}; {inner['len']}]"
            case "borrowed_ref" | "raw_pointer":
                sign = "*" if kind == "raw_pointer" else f"&{inner['lifetime'] or ''}"
                return f"{sign}{' mut' if inner['is_mutable'] else ''} {self.type(inner['type'])}"
            case "impl_trait":
                return f"impl {self.bounds(inner)}"
            case "dyn_trait":
                return f"dyn {' + '.join(sorted(self.path(it['trait']) for it in inner['traits']))}"
            case "qualified_path":
                return f"{self.type(inner['self_type'])}::{inner['name']}"
        sys.exit(f"error: the listing cannot print a type of the kind {kind}")

    def arguments(self, arguments: Json) -> list[str]:
        kind, inner = only(arguments or {"angle_bracketed": {"args": [], "constraints": []}})
        if kind == "parenthesized":
            return [self.tuple(inner["inputs"]), self.type(inner["output"] or {"tuple": []})]
        texts = [self.type(argument) for argument in inner["args"]]
        for constraint in inner["constraints"]:
            kind, term = only(constraint["binding"])
            value = self.type(term) if kind == "equality" else self.bounds(term)
            texts.append(f"{constraint['name']} = {value}")
        return texts

    def path(self, path: Json) -> str:
        api, item = self.listing.api, Item(self.crate, path["id"])
        arguments = self.arguments(path["args"])
        ours = api.definition(item)
        if ours and (alias := api.data(ours)["inner"].get("type_alias")):
            inside = Types(self.listing, ours.crate, {})
            for at, parameter in enumerate(alias["generics"]["params"]):
                given = arguments[at:at + 1] or [inside.type(parameter["kind"]["type"]["default"])]
                inside.bound[parameter["name"]] = given[0]
            return inside.type(alias["type"])
        if ours:
            name = self.listing.names.get(ours, f"hidden {api.data(ours)['name']}")
        else:
            crate, *_, last = api.summary(item)["path"]
            name = last if crate in STANDARD_CRATES else f"hidden {last}"
        return f"{name}<{', '.join(arguments)}>" if arguments else name


def instances(lines: set[str]) -> set[str]:
    """A function that takes `impl Trait` of ours also takes each type that implements it."""
    pairs = [m.groups() for it in lines if (m := re.fullmatch(r"(impl ferrib\S+) for (\S+)", it))]
    functions = [line.rpartition(" -> ") for line in lines if "(impl ferrib" in line]
    return {
        re.sub(rf"{re.escape(trait)}\b", kind, inputs) + arrow + output
        for trait, kind in pairs
        for inputs, arrow, output in functions
    }


def main() -> None:
    promised, present = (Api(Path(folder)) for folder in sys.argv[1:])
    before, now = (Listing(api, set(promised.items)).lines() for api in (promised, present))
    # A function that has become `const` has lost nothing.
    lost = sorted(before - now - instances(now) - {
        line.replace(": const ", ": ") for line in now
    })
    for line in lost:
        print(f"- {line}")
        subject = line.split(": ")[0] + ": "
        print("".join(f"+ {new}\n" for new in now - before if new.startswith(subject)), end="")
    print(f"{len(before)} facts were promised: {len(lost)} are lost, and {len(now - before)} new")
    sys.exit(bool(lost))


if __name__ == "__main__":
    main()
