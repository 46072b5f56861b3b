"""What decides what a run learns. Resuming, branching, studies and reports all ask here."""

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any, Self, cast

from syntaxjax.config.defaults import default_values
from syntaxjax.config.fields import Role
from syntaxjax.config.keys import SECTIONS
from syntaxjax.config.loading import flat_config
from syntaxjax.config.shipped import SHIPPED, shipped_class
from syntaxjax.storage.records import plain

#: Keys that name weights. It is the weights that count, and not where they lie.
ORIGIN_KEYS = ("model.pretrained", "train.branch_from")


@dataclasses.dataclass(frozen=True)
class Identity:
    values: dict[str, Any]  # of every key, and of each component's code
    roles: dict[str, Role]  # of those that this run uses
    origins: Mapping[str, Mapping[str, Any]]

    @classmethod
    def of(cls, record: Mapping[str, Any]) -> Self:
        """Of a run's record, or one of its earlier stages."""
        roles = {each.key: each.role for section in SECTIONS for each in section.fields().values()}
        values = default_values() | plain(flat_config(record["config"]))
        for component in record["components"]:
            roles |= {key: Role(role) for key, role in component["roles"].items()}
            if component["sort"] == "objective":
                values["objective"] = component["name"]
            if component["source"]:
                code = f"the code of {component['name']}"
                values[code] = component["source"]
                roles[code] = Role.BRANCH if component["sort"] == "loss" else Role.FIXED
            elif component["name"] in SHIPPED[component["sort"]]:  # it may have gained keys since
                fields = shipped_class(component["sort"], component["name"]).fields().values()
                roles |= {each.key: each.role for each in fields}
        datasets = {
            "dataset": record.get("dataset", {}).get("fingerprint"),
            "dataset to denoise": record.get("denoising_fingerprint"),
        }
        values |= {name: found[:16] for name, found in datasets.items() if found}
        roles |= {name: Role.FIXED for name, found in datasets.items() if found}
        return cls(values, cast(dict[str, Role], roles), record.get("origins", {}))

    def changes(self, new: "Identity", roles: Collection[Role]) -> list[str]:
        """In words, how `new` differs in the keys that have one of `roles`."""
        found = []
        for key, role in (self.roles | new.roles).items():
            before, now = self.values.get(key), new.values.get(key)
            if role not in roles:
                continue
            if key in self.origins and key in new.origins:
                if self.origins[key]["weights"] != new.origins[key]["weights"]:
                    found.append(f"other weights in {key} ({self.origins[key]['name']})")
            elif before == now:
                continue
            elif key.startswith("dataset"):
                found.append(f"another {key}")
            elif key.startswith("the code of"):
                name = key.removeprefix("the code of ")
                is_changed = before and now
                found.append(f"other code for {name}" if is_changed else f"{name} {_state(before)}")
            else:
                found.append(f"{key}={before} (now {now})")
        return found

    @property
    def settings(self) -> dict[str, Any]:
        """Equal for runs that differ in their seed at most. Defaults are left out."""
        values = dict(self.values)
        if origin := self.origins.get("model.pretrained"):
            values["model.pretrained"] = origin["lineage"]
        return {
            key: values.get(key)
            for key, role in sorted(self.roles.items())
            if role != Role.LOCAL
            and key not in ("seed", "train.branch_from")  # a branch's past is in its history
            and values.get(key) != default_values().get(key)
        }


def _state(code: str | None) -> str:
    return "on (now off)" if code else "off (now on)"
