"""A variant is a workspace with other settings than its parent's, on the parent's data, DVC cache and MLflow.

Editing the parent's params.yaml instead would change the settings of whatever else is running there.
"""

import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import product
from pathlib import Path
from typing import Any, get_args

from visgain.errors import VisgainError, some_of
from visgain.graph import read_stages
from visgain.layout import DATABASE, PARAMS, VARIANTS, own_paths
from visgain.settings import (
    BASE,
    Arm,
    DecodeSettings,
    Rival,
    Settings,
    apply_changes,
    flatten,
    load_settings,
    parse_settings,
    read_yaml,
)
from visgain.stage_inputs import paths_read
from visgain.storage import fingerprint
from visgain.workspace import copy_pipeline, start_dvc, write_params

MOST_ARMS = 64


class Variant:
    """`root` is the parent's own where the changes change nothing. The same settings always get the same folder."""

    def __init__(self, parent: Path, changes: Mapping[str, Any]) -> None:
        self.parent = parent
        own = load_settings(parent / PARAMS)
        self.params = read_yaml(parent / PARAMS, str(PARAMS))
        apply_changes(self.params, changes)
        self.settings = parse_settings(self.params)
        if self.settings.model.trust_remote_code and not own.model.trust_remote_code:
            raise VisgainError(f"model.trust_remote_code lets a model run code, so only {PARAMS} itself may set it")
        before, after = (flatten(each.model_dump(mode="json")) for each in (own, self.settings))
        self.changed = {name: value for name, value in after.items() if before.get(name, ...) != value}
        self.root = parent if own == self.settings else parent / VARIANTS / fingerprint(after)[:12]

    def make(self) -> None:
        """Or bring it up to date. Nothing may be running in it."""
        from dvc.repo import Repo

        if self.root == self.parent:
            return
        self.root.mkdir(parents=True, exist_ok=True)
        if not (self.root / ".dvc").exists():
            start_dvc(self.root, use_git=False)
        with Repo(str(self.parent)) as parent, Repo(str(self.root)) as repo, repo.config.edit() as config:
            # Links, or each variant would hold its own copy of all the images.
            config["cache"] = {"dir": parent.cache.local_cache_dir, "type": "hardlink,copy"}
        copy_pipeline(self.parent, self.root)
        write_params(self.root, self.with_outside_paths_absolute())
        # Relative paths stay as they are, since DVC reuses a stage only where its settings read the same.
        outs = {self.parent / out for stage in read_stages(self.root).values() for out in stage.outs}
        own = own_paths(self.parent, self.settings) | outs
        for path in [*users_paths(self.parent, own), self.parent / DATABASE]:
            if not os.path.lexists(link := self.root / path.relative_to(self.parent)):
                link.parent.mkdir(parents=True, exist_ok=True)
                link.symlink_to(os.path.relpath(path, link.parent))

    def with_outside_paths_absolute(self) -> Any:
        named = [path for paths in paths_read(self.settings).values() for path in paths if path]
        named += [Path(self.settings.model.name), Path(self.settings.base_model.name)]
        named += [Path(part.name) for own in self.settings.align.values() for part in own.parts.values()]
        named += [Path(own.similarity) for own in self.settings.analyse.planted.values()]
        outside = {path for path in named if not path.is_absolute() and os.path.normpath(path).startswith("..")}

        def moved(value: Any) -> Any:
            if isinstance(value, dict):
                return {key: moved(item) for key, item in value.items()}
            if isinstance(value, list):
                return list(map(moved, value))
            return str(self.parent / value) if isinstance(value, str) and Path(value) in outside else value

        return moved(self.params)


def users_paths(folder: Path, own: set[Path]) -> Iterator[Path]:
    """The largest that hold no output. Through a link to one that did, a variant would write over its parent's."""
    for path in set(folder.iterdir()) - own:
        if path.is_dir() and any(other.is_relative_to(path) for other in own):
            yield from users_paths(path, own)
        else:
            yield path


def named_arms(settings: Settings, names: Sequence[str] | None) -> dict[str, Arm]:
    if unknown := [name for name in names or () if name not in settings.arms]:
        raise VisgainError(f"{PARAMS} has no arm {some_of(unknown)}, only {some_of(settings.arms, 20)}")
    return {name: settings.arms[name] for name in names or settings.run_arms}


def takes_keep(arm: Arm) -> bool:
    """An arm that keeps everything is the control, and a budget takes the place of `keep`."""
    return arm.keep != 1 and not arm.budget


def arm_changes(
    settings: Settings, names: Sequence[str] | None, keep: float | None, seed: int | None
) -> dict[str, Any]:
    """The same share and seed for each of the arms."""
    arms = named_arms(settings, names)
    check_keep_applies(arms, keep is not None)
    changes = only_arms(settings, arms, settings.decode)
    for name, arm in arms.items():
        changes |= {f"arms.{name}.keep": keep} if keep is not None and takes_keep(arm) else {}
        changes |= {f"arms.{name}.seed": seed} if seed is not None else {}
    return changes


def sweep_changes(
    settings: Settings, names: Sequence[str] | None, keeps: Sequence[float], seeds: Sequence[int]
) -> dict[str, Any]:
    """An arm for each combination. One that equals the arm itself keeps its name, so that its work is reused."""
    arms = named_arms(settings, names)
    swept: dict[str, Arm] = {}
    check_keep_applies(arms, bool(keeps))
    for name, arm in arms.items():
        for keep, seed in product(keeps if keeps and takes_keep(arm) else [arm.keep], seeds or [arm.seed]):
            label = name + (f"-keep{100 * keep:.10g}".replace(".", "_") if keep and keep != arm.keep else "")
            label += f"-seed{seed}" * (seed != arm.seed)
            rules = arm.model_copy(update={"keep": keep, "seed": seed})
            if swept.setdefault(label, rules) != rules or settings.arms.get(label, rules) != rules:
                raise VisgainError(f"the sweep needs the name {label}, which another arm has: rename that one")
            if len(swept) > MOST_ARMS:
                raise VisgainError(f"the sweep has more than {MOST_ARMS} arms, each to be trained: split it")
    new = {f"arms.{label}": arm.model_dump() for label, arm in swept.items() if label not in settings.arms}
    return new | only_arms(settings, swept, settings.decode)


def method_changes(settings: Settings, names: Sequence[str] | None, rivals: Sequence[Rival] | None) -> dict[str, Any]:
    """An entry in `decode` for each rival and arm. LACING also needs each arm trained its way."""
    arms = {name: arm for name, arm in named_arms(settings, names).items() if names or not arm.lacing}
    new: dict[str, Any] = {}
    decode = {}
    for rival, (name, arm) in product(dict.fromkeys(rivals or get_args(Rival)), arms.items()):
        trained = name
        if rival == "lacing" and not arm.lacing:
            trained, rules = f"{name}-dual", arm.model_copy(update={"lacing": True})
            if settings.arms.get(trained, rules) != rules:
                raise VisgainError(f"LACING needs the name {trained}, which another arm has: rename that one")
            new[trained] = rules.model_dump()
        decode[f"{name}-{rival}"] = DecodeSettings(arm=trained, decoding=rival)
    return {f"arms.{name}": rules for name, rules in new.items()} | only_arms(settings, arms | new, decode)


def only_arms(settings: Settings, arms: Collection[str], entries: Mapping[str, DecodeSettings]) -> dict[str, Any]:
    """Run these, with the entries for `decode` that rest on them."""
    decode = {name: entry.model_dump() for name, entry in entries.items() if entry.arm in arms}
    changes: dict[str, Any] = {"run_arms": list(arms), **({"decode": decode} if entries else {})}
    for name, own in settings.analyse.faith.items():
        if absent := set(own.arms) - {BASE, *arms, *decode}:
            changes[f"analyse.faith.{name}.arms"] = [arm for arm in own.arms if arm not in absent]
    return changes


def check_keep_applies(arms: Mapping[str, Arm], is_given: bool) -> None:
    if is_given and not any(map(takes_keep, arms.values())):
        raise VisgainError(f"keep would have no effect on {some_of(arms)}: each keeps all records or has a budget")
