//! Names and signs requests, as the Standard Webhooks specification says.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use hmac::{Hmac, KeyInit, Mac};
use sha2::{Digest, Sha256};

use crate::{Error, Result};

/// The specification's own minimum.
const SHORTEST_SECRET: usize = 24;

#[derive(Clone, PartialEq, Eq)]
pub(super) struct Secret(Vec<u8>);

impl Secret {
    pub fn parse(text: &str) -> Result<Self> {
        let invalid = |reason: &str| Error::Config(format!("a webhook's signing secret {reason}"));
        // A secret that was read from a file often has a byte order mark or a line's end.
        let text = text.trim_start_matches('\u{feff}').trim();
        let key = STANDARD.decode(text.strip_prefix("whsec_").unwrap_or(text));
        match key.map_err(|_| invalid("must be `whsec_` and then base64"))? {
            key if key.len() < SHORTEST_SECRET => Err(invalid("must hold at least 24 bytes")),
            key => Ok(Self(key)),
        }
    }

    /// One entry of the header `webhook-signature`.
    pub fn sign(&self, id: &str, timestamp: i64, body: &[u8]) -> String {
        let mac = Hmac::<Sha256>::new_from_slice(&self.0).expect("HMAC takes a key of any length");
        let mac = mac.chain_update(format!("{id}.{timestamp}.")).chain_update(body);
        format!("v1,{}", STANDARD.encode(mac.finalize().into_bytes()))
    }
}

/// The header `webhook-id`. It comes from the payload itself, so it is the same on any replica.
///
/// `write_id` tells apart two tasks that had the same id, and said the same at the same version.
pub(super) fn webhook_id(
    task_id: &str,
    config_id: Option<&str>,
    write_id: i64,
    body: &[u8],
) -> String {
    let delivery = serde_json::json!([task_id, config_id, write_id]).to_string();
    let digest = Sha256::new().chain_update(delivery).chain_update(body).finalize();
    format!("msg_{}", hex::encode(&digest[..16]))
}

/// Tells one URL from another, and gives away no secret in it. JSON's numbers can hold it exactly.
pub(super) fn url_hash(url: &str) -> i64 {
    Sha256::digest(url)[..6].iter().fold(0, |hash, byte| hash << 8 | i64::from(*byte))
}
