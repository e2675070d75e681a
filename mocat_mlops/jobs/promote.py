"""The `models promote` and `models rollback` jobs, which change the prod alias."""

from mocat_mlops.bundle.session import Bundle
from mocat_mlops.errors import MocatError
from mocat_mlops.jobs.promotion_rules import (
    FAILED,
    PASSED,
    RuleVerdict,
    apply_policy,
    load_candidate,
)
from mocat_mlops.settings.policy import read_policy
from mocat_mlops.tracking.alias_history import AliasChange, find_rollback_target
from mocat_mlops.tracking.model_uri import RegisteredVersion
from mocat_mlops.tracking.registry import Registry

# All verdicts are stored in one MLflow tag, which has a length limit.
MAX_VERDICT_LENGTH = 400
MAX_TOTAL_VERDICT_LENGTH = 2800


def promote_version(
    registry: Registry,
    version: RegisteredVersion,
    cohort: str | None,
    reason: str | None,
    force: bool,
) -> AliasChange | None:
    """Point prod at `version` if the policy passes. Return None if it is prod already.

    `force` overrides every rule but one: a damaged bundle is never promoted.
    """
    policy_path = registry.store.location.policy_path
    policy = read_policy(policy_path)
    prod_version = registry.get_prod_version(version.name)
    try:
        candidate = load_candidate(registry, version)
    except MocatError as error:
        raise MocatError(
            f"{version} was not promoted. Rule bundle_intact failed: {error}"
        ) from error
    if prod_version and prod_version.number == version.number:
        return None

    if policy_path.exists():
        policy_source = str(policy_path.resolve())
    else:
        policy_source = f"the defaults, as there is no {policy_path}"
    verdicts = [RuleVerdict("bundle_intact", PASSED)]
    verdicts += apply_policy(registry, prod_version, candidate, cohort, policy)
    failed = [verdict for verdict in verdicts if verdict.result == FAILED]
    if failed and not force:
        rules = "".join(f"\n  Rule {verdict.rule} {verdict}" for verdict in failed)
        raise MocatError(
            f"{version} was not promoted.{rules}\nThe policy is from {policy_source}. To"
            " promote it anyway, use --force REASON."
        )

    max_length = min(MAX_VERDICT_LENGTH, MAX_TOTAL_VERDICT_LENGTH // len(verdicts))
    checks = {"policy": policy_source[:MAX_VERDICT_LENGTH]}
    checks |= {verdict.rule: str(verdict)[:max_length] for verdict in verdicts}
    action = "force" if force else "promote"
    prod_number = prod_version.number if prod_version else None
    change = AliasChange(
        action, prod_number, version.number, reason or "it passed the policy", checks
    )
    registry.set_prod_alias(version.name, change)
    return change


def rollback_prod(registry: Registry, name: str, reason: str | None) -> AliasChange:
    """Point the prod alias of `name` at the version that it had before its last change."""
    prod_version = registry.find_version(name, "prod")
    other_numbers = {version.number for version in registry.list_versions(name)} - {
        prod_version.number
    }
    target_number = find_rollback_target(registry.list_alias_changes(name), other_numbers)
    if target_number is None:
        raise MocatError(f"{name} has no move to undo. See `mocat models history {name}`.")
    try:
        Bundle(registry.version_files.fetch_bundle(registry.find_version(name, str(target_number))))
    except MocatError as error:
        raise MocatError(f"Cannot roll back to version {target_number}: {error}") from error
    reason = reason or f"to undo the move to version {prod_version.number}"
    change = AliasChange("rollback", prod_version.number, target_number, reason)
    registry.set_prod_alias(name, change)
    return change
