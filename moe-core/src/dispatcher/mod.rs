//! Dispatchers bring tokens to their experts' weights.
//!
//! [`Dropless`] serves every edge. [`Capacity`] wraps any dispatcher and limits each expert's tokens.
//! Whichever runs, [`RouteTrace::load`](crate::RouteTrace::load) reports the load, the dropped edges and MaxVio.

mod capacity;
mod dropless;

use std::fmt::Debug;

pub(crate) use capacity::best_first;
pub use capacity::{Capacity, Limit, Overflow, Priority, capacity};
pub use dropless::Dropless;

use crate::{Cx, Expert, Result, RouteInput, Router, Routing, Scope, Tensor};

/// What a dispatcher may look at, besides the edges.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub struct DispatchInput<'a> {
    /// The maths to run.
    pub expert: &'a dyn Expert,
    /// What chose the edges, and can name others.
    pub router: &'a dyn Router,
    /// What it chose from. The rows to compute are `route.tokens.x`.
    pub route: RouteInput<'a>,
}

/// The result of a dispatch.
#[derive(Debug, Clone)]
pub struct Dispatched {
    /// `[T, D]`: each token's weighted sum.
    pub output: Tensor,
    /// The edges that were computed, after any dropping or rerouting.
    pub served: Routing,
}

/// Runs the experts. It owns their weights, so it decides where they live and how many tokens each takes.
pub trait Dispatcher: Debug + Send + Sync {
    /// What one token's output depends on at inference, given its edges.
    fn scope(&self) -> Scope {
        Scope::Token
    }

    /// The same in training.
    fn training_scope(&self) -> Scope {
        self.scope()
    }

    /// Computes `routing`.
    fn dispatch(&self, cx: &Cx, input: &DispatchInput, routing: &Routing) -> Result<Dispatched>;
}
