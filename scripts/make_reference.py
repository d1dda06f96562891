"""Write docs/api.md from the docstrings of all that `layerprobe` exports."""

import inspect
import re
from annotationlib import Format
from pathlib import Path

import layerprobe as lp
from layerprobe.analysis.result import Result

PAGE = Path(__file__).parents[1] / "docs/api.md"
_HEAD = "# API reference\n\n`python scripts/make_reference.py` builds this page from the docstrings.\n"


def call(name, function):
    signature = inspect.signature(function, annotation_format=Format.STRING)
    parameters = [own.replace(annotation=own.empty) for own in signature.parameters.values()]
    shown = inspect.Signature([own for own in parameters if own.name not in ("self", "cls")])
    return name + re.sub(r"\(([\d.e+-]+), [\d.e+, -]{30,}, ([\d.e+-]+)\)", r"(\1, ..., \2)", str(shown))


def prose(thing):
    text, _, arguments = (
        re.sub(r":\w+:", "", inspect.cleandoc(thing.__doc__ or "")).replace("``", "`").partition("\nArgs:\n")
    )
    entries = re.split(r"^    (?=\S)", arguments, flags=re.M)[1:]
    return "\n".join([text, *("- `{}`: {}".format(*" ".join(own.split()).split(": ", 1)) for own in entries)]).strip()


def members(kind):
    ours = [
        base
        for base in kind.__mro__
        if base.__module__.startswith("layerprobe") and (base is kind or base is not Result)
    ]
    for name in dict.fromkeys(name for base in ours for name in vars(base) if not name.startswith("_")):
        member = getattr(kind, name)
        if (isinstance(member, property) or inspect.isroutine(member)) and member.__doc__ and name != "pictures":
            shown = name if isinstance(member, property) else call(name, member)
            yield f"- `{shown}`: {' '.join(prose(member).split())}"


def page():
    parts = [_HEAD]
    for name in sorted((own for own in vars(lp).copy() if own[0] != "_"), key=lambda own: (own[0].isupper(), own)):
        if inspect.ismodule(thing := getattr(lp, name)):
            continue
        is_made = name.endswith(("Result", "Error")) or name in ("Activations", "Estimator", "Method", "TunedLens")
        parts += [f"## {name}\n", *([] if is_made else [f"`{call(name, thing)}`\n"]), prose(thing) + "\n"]
        if inspect.isclass(thing) and (listed := list(members(thing))):
            parts.append("\n".join(listed) + "\n")
    return "\n".join([*parts, "## Every result\n", prose(Result) + "\n", *members(Result), ""])


if __name__ == "__main__":
    PAGE.write_text(page())
