//! Runs models that are larger than memory, with their routed experts as a cache.

pub mod policy;
