"""The table of methods: each way to decode or train, with every arm that has it."""

from collections import defaultdict
from typing import Any

from visgain.reporting.grades import decoding_text, figure
from visgain.settings import BASE


def methods_table(grades: dict[str, Any], with_lacing: set[str]) -> tuple[list[list[str]], list[str]]:
    """Its rows and notes. Both are empty where the arms have only one method."""
    decoded, results = grades.get("decoded", {}), grades["arms"]
    methods: dict[str, list[str]] = defaultdict(list)
    notes = []
    for name in [name for name in results if name != BASE]:
        decoding = next(iter(results[name].values()))["decoding"]
        methods[decoding["method"] + ", trained with LACING" * (decoded.get(name, name) in with_lacing)].append(name)
        if name in decoded:
            unparsed = ", ".join(
                f"{own['title']} {own['unparsed']}" for own in results[name].values() if own.get("unparsed")
            )
            notes.append(f"{name} has the decoding {decoding_text(decoding)}. Unparsed: {unparsed or 'none'}.")
    if not decoded:
        return [], []
    columns = [(name, metric, own) for name, own in results[BASE].items() for metric in own["headline"]]
    rows = [["Method", "Arm", *(own["headline"][metric] for _, metric, own in columns)]]
    for method, (first, *others) in methods.items():
        for name in (first, *others):
            cells = (figure(results[name][key]["metrics"].get(metric), own["decimals"]) for key, metric, own in columns)
            rows.append([method, decoded.get(name, name), *cells])
        for name in others:
            paired = grades["differences"][f"{name} - {first}"]
            cells = (figure(paired[key].get(metric), own["decimals"], "+") for key, metric, own in columns)
            rows.append([method, f"{decoded.get(name, name)} - {decoded.get(first, first)}", *cells])
    return rows, notes
