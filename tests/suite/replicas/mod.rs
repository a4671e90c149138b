//! `ReplicaHandler`, in real processes on one database.

mod cancel;
mod recovery;
mod subscribe;
mod turns;
