//! Whose tasks a handle, a query or a write can see.

use std::sync::Arc;

/// Some owners, or some agents. A task may have no owner, and no agent.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub(crate) enum Among {
    #[default]
    Any,
    Nobody,
    One(Arc<str>),
    OneOrNobody(Arc<str>),
}

impl Among {
    pub fn exactly(name: Option<&str>) -> Self {
        name.map_or(Self::Nobody, |name| Self::One(name.into()))
    }

    /// The name that a new task gets.
    pub fn name(&self) -> Option<&str> {
        match self {
            Self::One(name) | Self::OneOrNobody(name) => Some(name),
            Self::Any | Self::Nobody => None,
        }
    }

    pub fn contains(&self, name: Option<&str>) -> bool {
        match (self, name) {
            (Self::Any, _) | (Self::Nobody | Self::OneOrNobody(_), None) => true,
            (_, name) => name == self.name(),
        }
    }

    /// Each member, where `None` stands for nobody. `Any` has no list, and gives an empty one.
    pub fn members(&self) -> Vec<Option<&str>> {
        match self {
            Self::Any => vec![],
            Self::Nobody => vec![None],
            Self::One(name) => vec![Some(name)],
            Self::OneOrNobody(name) => vec![Some(name), None],
        }
    }

    /// Those that are in both. `None` if there are none.
    fn and(&self, other: &Self) -> Option<Self> {
        if *self == Self::Any {
            return Some(other.clone());
        }
        let mut members = self.members();
        members.retain(|member| other.contains(*member));
        match members[..] {
            [] => None,
            [member] => Some(Self::exactly(member)),
            _ => Some(self.clone()),
        }
    }
}

/// Any task outside a scope looks as if it did not exist.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub(crate) struct Scope {
    pub owner: Among,
    pub agent: Among,
}

impl Scope {
    pub const ALL: Self = Self { owner: Among::Any, agent: Among::Any };

    pub fn contains(&self, owner: Option<&str>, agent: Option<&str>) -> bool {
        self.owner.contains(owner) && self.agent.contains(agent)
    }

    /// The tasks that are in both. `None` if there can be none.
    pub fn and(&self, other: &Self) -> Option<Self> {
        Some(Self { owner: self.owner.and(&other.owner)?, agent: self.agent.and(&other.agent)? })
    }
}

#[cfg(test)]
mod tests {
    use super::Among::*;

    #[test]
    fn an_intersection_holds_exactly_what_both_hold() {
        let sets = [
            Any,
            Nobody,
            One("".into()),
            One("a".into()),
            OneOrNobody("a".into()),
            OneOrNobody("b".into()),
        ];
        let names = [None, Some(""), Some("a"), Some("b")];
        let held = sets.clone().map(|set| names.map(|name| u8::from(set.contains(name))));
        let expected =
            [[1, 1, 1, 1], [1, 0, 0, 0], [0, 1, 0, 0], [0, 0, 1, 0], [1, 0, 1, 0], [1, 0, 0, 1]];
        assert_eq!(held, expected);
        for (a, b) in sets.iter().flat_map(|a| sets.iter().map(move |b| (a, b))) {
            for name in names {
                let both = a.and(b).is_some_and(|both| both.contains(name));
                assert_eq!(both, a.contains(name) && b.contains(name), "{a:?}, {b:?}, {name:?}");
            }
        }
    }
}
