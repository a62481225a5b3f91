//! The one primitive that all traffic between hosts is made of.

use std::{fmt::Display, ops::Range};

use moe_core::Result;

/// Words, and which of them go to or come from which rank.
#[derive(Debug, Default)]
pub struct Messages {
    /// Their storage.
    pub words: Vec<u32>,
    /// Each message's other end and place. Messages between two ranks keep their order; empty ones are not sent.
    pub places: Vec<(usize, Range<usize>)>,
}

/// Waits for an exchange, and gives back the words that were sent and those that were received.
pub type Completion = Box<dyn FnOnce() -> Result<[Vec<u32>; 2]> + Send>;

/// The processes of a job. [`Mpi`](crate::Mpi) is the implementation.
pub trait Network: Send + Sync {
    /// This process's number, from 0.
    fn rank(&self) -> usize;

    /// How many there are.
    fn size(&self) -> usize;

    /// The name of the machine that a rank runs on.
    fn host(&self, rank: usize) -> &str;

    /// Starts sending `out` and receiving `into`, whose places must not overlap.
    fn start(&self, out: Messages, into: Messages) -> Result<Completion>;

    /// Reports `problem` and ends every rank with the exit status `status`.
    fn abort(&self, problem: &dyn Display, status: u8) -> !;
}
