//! Encryption: the only code that knows what a sealed value looks like.
//!
//! ```text
//! mod      seals and opens one text of a task's
//! plans    seals all that a planned write stores
//! labels   hashes labels, so that queries can match them
//! secrets  push configs and stored headers, whose rows name their key in a column
//! ```

mod labels;
mod plans;
mod secrets;

use std::borrow::Cow;
use std::fmt::Display;

use crate::error::{Error, Result};
use crate::model::row::TaskRow;
use crate::model::sealing::Place;
use crate::options::{Key, Series, key_id};

/// A sealed text is ` "sealed:ID:FINGERPRINT:BASE64" `.
///
/// No plain value starts with a space and a quote, so none can pass for one. It is still JSON, with or without its first
/// and last character, so the SQL that joins values and lists works on both kinds.
const START: &str = " \"sealed:";
const END: &str = "\" ";

const NO_KEYS: &str =
    "and this store has no keys; enable the `encryption` feature and give it that key";
const NOT_IN_RING: &str = "which is not in the key ring";

/// A store's keys. The current one is first.
pub(crate) struct Vault {
    keys: Vec<Key>,
}

impl Vault {
    pub const fn new(keys: Vec<Key>) -> Self {
        Self { keys }
    }

    pub fn keyless() -> &'static Self {
        static KEYLESS: Vault = Vault::new(Vec::new());
        &KEYLESS
    }

    pub fn keys(&self) -> &[Key] {
        &self.keys
    }

    /// The key with this name, which `what` is sealed with.
    pub fn key(&self, name: &str, what: impl Display) -> Result<&Key> {
        let id = key_id(name);
        self.keys.iter().find(|key| *key.name == *name).ok_or_else(|| {
            let why = match self.keys.iter().any(|key| key.id() == id) {
                true => "and the key ring has a wrong key under that id",
                false if self.keys.is_empty() => NO_KEYS,
                false => NOT_IN_RING,
            };
            Error::Key(format!("{what} is encrypted with key {id:?}, {why}"))
        })
    }

    /// The key that last sealed the task, if it is sealed.
    pub fn key_of(&self, task: &TaskRow) -> Result<Option<&Key>> {
        task.sealed_by.as_ref().map(|name| self.task_key(name, &task.id)).transpose()
    }

    fn task_key(&self, name: &str, task_id: &str) -> Result<&Key> {
        self.key(name, format_args!("task {task_id:?}"))
    }

    /// A stored text as it was given. One that was never sealed is returned as it is.
    pub fn open<'t>(&self, place: Place<'_>, stored: &'t str) -> Result<Cow<'t, str>> {
        match stored.strip_prefix(START) {
            Some(rest) => {
                self.open_bare(place, rest.strip_suffix(END).unwrap_or("")).map(Cow::Owned)
            }
            None => Ok(Cow::Borrowed(stored)),
        }
    }

    pub fn open_optional(&self, place: Place<'_>, stored: Option<&str>) -> Result<Option<String>> {
        stored.map(|stored| self.open(place, stored).map(Cow::into_owned)).transpose()
    }

    /// As [`Self::open`], for a value that a JSON parser has found among others, and so is without its spaces.
    pub fn open_element<'t>(&self, place: Place<'_>, json: &'t str) -> Result<Cow<'t, str>> {
        match json.strip_prefix(START.trim_start()) {
            Some(rest) => self.open_bare(place, rest.trim_end_matches('"')).map(Cow::Owned),
            None => Ok(Cow::Borrowed(json)),
        }
    }

    /// Opens what [`seal_bare`] has made.
    pub fn open_bare(&self, place: Place<'_>, bare: &str) -> Result<String> {
        let Place { task_id, column, .. } = place;
        let altered = || {
            let reason = format_args!("its {column} does not decrypt: it was altered or moved");
            Error::corrupt(task_id, reason)
        };
        let name_end = bare.match_indices(':').nth(1).ok_or_else(altered)?.0;
        let key = self.task_key(&bare[..name_end], task_id)?;
        key.open(&bare[name_end + 1..], &place.to_string()).ok_or_else(altered)
    }
}

/// Whether any of the values that have been joined into `json` is sealed. Plain JSON has no space outside its
/// strings, and no bare quote inside them.
pub(crate) fn holds_sealed(json: &str) -> bool {
    json.contains(START)
}

/// How each text that is sealed with this key starts.
#[cfg(feature = "encryption")]
pub(crate) fn start_of_texts(key: &Key) -> String {
    format!("{START}{}:", key.name)
}

pub(crate) fn seal(
    key: &Key,
    series: &mut Series,
    place: Place<'_>,
    plain: &str,
) -> Result<String> {
    key.seal(series, plain, place, (&[START, &key.name, ":"], END)).ok_or_else(no_randomness)
}

/// The key's name and the ciphertext, without the marks that tell a sealed column from a plain one.
pub(crate) fn seal_bare(key: &Key, place: Place<'_>, plain: &str) -> Result<String> {
    key.seal(&mut Series::default(), plain, place, (&[&key.name, ":"], ""))
        .ok_or_else(no_randomness)
}

fn no_randomness() -> Error {
    Error::Key("nothing can be encrypted, since the system gives no random numbers".to_owned())
}
