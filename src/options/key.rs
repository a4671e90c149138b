//! One key, and all that is computed with it.

use std::fmt;
#[cfg(feature = "encryption")]
use std::io::Write;
use std::sync::Arc;

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
#[cfg(feature = "encryption")]
use chacha20poly1305::aead::{AeadInOut, Generate};
#[cfg(feature = "encryption")]
use chacha20poly1305::{XChaCha20Poly1305, XNonce};
#[cfg(feature = "encryption")]
use hmac::KeyInit;
use hmac::{Hmac, Mac};
use sha2::Sha256;

/// Without the feature `encryption`, none can be made.
#[derive(Clone)]
pub(crate) struct Key {
    /// `ID:FINGERPRINT`. The fingerprint tells it from another key that was given the same id.
    pub name: Arc<str>,
    hasher: Hmac<Sha256>,
    #[cfg(feature = "encryption")]
    cipher: XChaCha20Poly1305,
}

/// What the values of one write share, since a random draw and a buffer each cost as much as sealing a small value.
///
/// The first nonce comes from the system, and the rest count up from it. No series outlives its write, so a
/// forked process or a cloned machine does not go on with the same one.
#[derive(Default)]
pub(crate) struct Series {
    #[cfg(feature = "encryption")]
    last_nonce: Option<XNonce>,
    #[cfg(feature = "encryption")]
    buffer: Vec<u8>,
}

#[cfg(feature = "encryption")]
impl Series {
    fn next_nonce(&mut self) -> Option<XNonce> {
        let mut nonce = self.last_nonce.or_else(|| XNonce::try_generate().ok())?;
        let count = nonce.last_chunk_mut()?;
        *count = u64::from_le_bytes(*count).wrapping_add(1).to_le_bytes();
        Some(*self.last_nonce.insert(nonce))
    }
}

/// The id in a key's name.
pub(crate) fn key_id(name: &str) -> &str {
    name.split_once(':').map_or(name, |(id, _)| id)
}

impl Key {
    pub fn id(&self) -> &str {
        key_id(&self.name)
    }

    /// A hash that only this key gives. No text may hold NUL.
    pub fn hash(&self, texts: &[&str]) -> String {
        let hash = self.hasher.clone().chain_update(texts.join("\0")).finalize();
        BASE64.encode(&hash.into_bytes()[..18])
    }
}

#[cfg(feature = "encryption")]
impl Key {
    const NONCE_BYTES: usize = 24;
    /// Room for a usual binding, the nonce and the tag, so that adding them moves no text.
    const SPARE_BYTES: usize = 512;

    pub fn new(id: &str, key: [u8; 32]) -> Self {
        let hmac = |key: &[u8]| Hmac::<Sha256>::new_from_slice(key).expect("HMAC takes any key");
        let derive = |purpose: &str| hmac(&key).chain_update(purpose).finalize().into_bytes();
        Self {
            name: format!("{id}:{}", hex::encode(&derive("a2a-fingerprint-1")[..4])).into(),
            hasher: hmac(&derive("a2a-labels-1")),
            cipher: XChaCha20Poly1305::new(&key.into()),
        }
    }

    /// `start`, then a nonce, the ciphertext and its tag in base64, then `end`. Only the same `binding` opens it.
    pub fn seal(
        &self,
        series: &mut Series,
        plain: &str,
        binding: impl fmt::Display,
        (start, end): (&[&str], &str),
    ) -> Option<String> {
        let (nonce, buffer) = (series.next_nonce()?, &mut series.buffer);
        buffer.clear();
        buffer.reserve(Self::SPARE_BYTES + plain.len());
        write!(buffer, "{binding}").ok()?;
        let binding_bytes = buffer.len();
        buffer.extend_from_slice(&nonce);
        buffer.extend_from_slice(plain.as_bytes());
        let (binding, rest) = buffer.split_at_mut(binding_bytes);
        let text = &mut rest[Self::NONCE_BYTES..];
        let tag = self.cipher.encrypt_inout_detached(&nonce, binding, text.into()).ok()?;
        buffer.extend_from_slice(&tag);

        let bytes = &buffer[binding_bytes..];
        let marks = start.iter().map(|it| it.len()).sum::<usize>() + end.len();
        let mut sealed = String::with_capacity(marks + bytes.len().div_ceil(3) * 4);
        sealed.extend(start.iter().copied());
        BASE64.encode_string(bytes, &mut sealed);
        Some(sealed + end)
    }

    pub fn open(&self, sealed: &str, binding: &str) -> Option<String> {
        let mut bytes = BASE64.decode(sealed).ok()?;
        let nonce = XNonce::from(*bytes.first_chunk::<{ Self::NONCE_BYTES }>()?);
        bytes.drain(..Self::NONCE_BYTES);
        self.cipher.decrypt_in_place(&nonce, binding.as_bytes(), &mut bytes).ok()?;
        String::from_utf8(bytes).ok()
    }
}

#[cfg(not(feature = "encryption"))]
impl Key {
    pub fn seal(
        &self,
        _: &mut Series,
        _: &str,
        _: impl fmt::Display,
        _: (&[&str], &str),
    ) -> Option<String> {
        None
    }

    pub fn open(&self, _: &str, _: &str) -> Option<String> {
        None
    }
}

impl fmt::Debug for Key {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.id().fmt(formatter)
    }
}

#[cfg(all(test, feature = "encryption"))]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn no_two_values_share_a_nonce_within_a_series_or_between_two() {
        let (key, mut nonces) = (Key::new("k", [7; 32]), HashSet::new());
        for mut series in [Series::default(), Series::default()] {
            for length in 0..1000 {
                let plain = "x".repeat(length % 700);
                let sealed = key.seal(&mut series, &plain, length, (&[], "")).unwrap();
                assert_eq!(key.open(&sealed, &length.to_string()), Some(plain));
                assert!(nonces.insert(BASE64.decode(sealed).unwrap()[..Key::NONCE_BYTES].to_vec()));
            }
        }
    }
}
