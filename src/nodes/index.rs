//! Keys that point into a node, so that an index costs no copy of its UUID or name.

use std::borrow::Borrow;
use std::cmp::Ordering;
use std::sync::Arc;

use crate::nodes::rules::Node;

pub const UUID: bool = false;
pub const NAME: bool = true;

pub struct By<const KEY: bool>(pub Arc<Node>);

impl<const KEY: bool> Borrow<str> for By<KEY> {
    fn borrow(&self) -> &str {
        if KEY == NAME { self.0.label() } else { &self.0.uuid }
    }
}

impl<const KEY: bool> Ord for By<KEY> {
    fn cmp(&self, other: &Self) -> Ordering {
        str::cmp(self.borrow(), other.borrow())
    }
}

impl<const KEY: bool> PartialOrd for By<KEY> {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl<const KEY: bool> PartialEq for By<KEY> {
    fn eq(&self, other: &Self) -> bool {
        self.cmp(other).is_eq()
    }
}

impl<const KEY: bool> Eq for By<KEY> {}
