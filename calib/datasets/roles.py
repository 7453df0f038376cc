"""Assigns a role to each class, with the same validation for training and for the build."""

from collections.abc import Sequence

from edge.core.class_rule import ClassRule, Role
from edge.core.errors import InputError


def build_class_rules(
    names: Sequence[str], good: Sequence[str], ignore: Sequence[str], exclusive: bool
) -> list[ClassRule]:
    """Return a rule for each of `names`; a class in neither `good` nor `ignore` is a defect.

    `exclusive` is true for a classifier. Raises InputError for an inconsistent assignment.
    """
    roles: dict[str, Role] = {}
    names_by_role: dict[Role, Sequence[str]] = {"good": good, "ignore": ignore}
    for role, role_names in names_by_role.items():
        for name in role_names:
            if name not in names or roles.setdefault(name, role) != role:
                raise InputError(
                    f"--{role} {name}: give each role to one of its classes, {', '.join(names)}"
                )
    if len(roles) == len(names):
        raise InputError("no class is left as a defect; drop a --good or --ignore")
    if exclusive and "good" not in roles.values():
        raise InputError(f"a classifier needs a good class; give --good, one of {', '.join(names)}")
    return [ClassRule(name, roles.get(name, "defect")) for name in names]
