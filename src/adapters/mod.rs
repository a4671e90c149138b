//! Other crates' traits, on top of the store. They translate types and errors, and hold no SQL.

#[cfg(feature = "adk")]
mod adk;
mod sdk;
