//! The two mechanisms that bound all work: how much is taken on, and how often it is tried.

pub mod budget;
pub mod pool;
