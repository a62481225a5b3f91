//! Offloaded models against resident ones, and the cache's policy against others.

mod policies;
