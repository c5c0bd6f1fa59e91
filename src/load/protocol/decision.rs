//! The rules for writing to a key that may already exist. They perform no I/O.

use crate::load::LoadMode;
use crate::load::ownership::Provenance;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum WriteDecision {
    Create,
    /// The value is already stored, so only its TTL is set, after verification.
    Renew,
    Replace,
    /// The key is left to the application.
    Skip,
}

/// What a key has, compared with the value to write.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum KeyContent {
    Missing,
    SameValue(Provenance),
    /// A different value that a load wrote.
    OwnedValue,
    /// Any other value or type.
    ApplicationValue,
}

/// Which stored values a load may change.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum ReplacePolicy {
    /// Those that a load wrote, unless their TTL shows that the application has written them again.
    OwnedValueAndTtl,
    /// Those that a load wrote.
    OwnedValue,
    /// `replace = true`.
    Always,
}

pub fn decide_write(content: KeyContent, policy: ReplacePolicy, mode: LoadMode) -> WriteDecision {
    match (content, policy) {
        (KeyContent::Missing, _) => WriteDecision::Create,
        _ if !mode.can_change_entries() => WriteDecision::Skip,
        (KeyContent::SameValue(_), ReplacePolicy::Always)
        | (KeyContent::SameValue(Provenance::Verified | Provenance::Unverified), _)
        | (KeyContent::SameValue(Provenance::ModifiedTtl), ReplacePolicy::OwnedValue) => WriteDecision::Renew,
        (KeyContent::OwnedValue, _) | (_, ReplacePolicy::Always) => WriteDecision::Replace,
        _ => WriteDecision::Skip,
    }
}

#[cfg(test)]
mod tests {
    use super::WriteDecision::{Create, Renew, Replace, Skip};
    use super::*;

    #[test]
    fn decision_depends_on_content_policy_and_mode() {
        let policies = [ReplacePolicy::OwnedValueAndTtl, ReplacePolicy::OwnedValue, ReplacePolicy::Always];
        // The content, the expected decision under each policy, and that in `CreateOnly` mode.
        let table = [
            (KeyContent::Missing, [Create, Create, Create], Create),
            (KeyContent::SameValue(Provenance::Verified), [Renew, Renew, Renew], Skip),
            (KeyContent::SameValue(Provenance::Unverified), [Renew, Renew, Renew], Skip),
            (KeyContent::SameValue(Provenance::ModifiedTtl), [Skip, Renew, Renew], Skip),
            (KeyContent::SameValue(Provenance::Application), [Skip, Skip, Renew], Skip),
            (KeyContent::OwnedValue, [Replace, Replace, Replace], Skip),
            (KeyContent::ApplicationValue, [Skip, Skip, Replace], Skip),
        ];
        for (content, expected, create_only) in table {
            let decide = |mode| policies.map(|policy| decide_write(content, policy, mode));
            assert_eq!(decide(LoadMode::DryRun), expected, "{content:?}");
            assert_eq!(decide(LoadMode::Reload { master_address: None }), expected, "{content:?}");
            assert_eq!(decide(LoadMode::CreateOnly), [create_only; 3], "{content:?}");
        }
    }
}
