//! The two mechanisms that bound all work: how much is taken on, and how often it is tried.

pub mod budget;
pub mod pool;

use std::sync::{Mutex, MutexGuard, PoisonError};

/// Locks a mutex even if it is poisoned. A panic in a job fails that job alone, and no lock here guards
/// data that it could leave inconsistent.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
