//! What a receiver may have got beyond its delivery's cursor.
//!
//! A receiver drops a payload whose version is not above the last that it took. A payload of merged
//! chunks has the version of its last one. So if the chunks 3 to 5 were taken and the answer was lost, a
//! payload of 3 to 7 would double three of them. An *offer* is saved to prevent that: it says how far the
//! doubt reaches, and what may be sent until the cursor is past it.

use serde::ser::SerializeMap;
use serde::{Deserialize, Serialize, Serializer};

#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) struct Offer {
    pub kind: OfferKind,
    /// The highest version that the receiver may have. No chunks are merged across it.
    pub version: i64,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum OfferKind {
    /// One payload, from the cursor to the version. The retry repeats it.
    Exact,
    /// A snapshot, sent in place of the events. The retry is a snapshot too.
    Snapshot,
    /// Whatever a replica sent before its claim expired. A snapshot goes where it may have merged chunks.
    Unknown,
    /// Merged chunks or a snapshot, which the receiver refused. The events go one by one.
    Singly,
}

impl Offer {
    pub fn after_takeover(saved: Option<Self>, version: i64) -> Self {
        match saved.map(|it| it.kind) {
            Some(OfferKind::Snapshot) => Self { kind: OfferKind::Snapshot, version },
            _ => Self { kind: OfferKind::Unknown, version },
        }
    }

    /// The offer once a payload that ends at `version` is on its way.
    pub fn after_sending(earlier: Option<Self>, version: i64, is_snapshot: bool) -> Self {
        match earlier {
            _ if is_snapshot => Self { kind: OfferKind::Snapshot, version },
            Some(earlier) => Self { version: version.max(earlier.version), ..earlier },
            None => Self { kind: OfferKind::Exact, version },
        }
    }

    pub(super) fn to_columns<S: Serializer>(
        offer: &Option<Self>,
        to: S,
    ) -> Result<S::Ok, S::Error> {
        let mut columns = to.serialize_map(Some(2))?;
        columns.serialize_entry("offer", &offer.map(|it| it.kind))?;
        columns.serialize_entry("offer_version", &offer.map(|it| it.version))?;
        columns.end()
    }
}
